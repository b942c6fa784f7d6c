import popart
from popxl import _logging


def test_the_two_chains_of_exceptions():
    assert issubclass(popart.popart_internal_exception, popart.popart_exception)
    assert issubclass(popart.popart_runtime_error, popart.popart_exception)
    assert popart.poplar_application_runtime_error.__mro__[1:4] == (
        popart.poplar_runtime_error,
        popart.poplar_exception,
        Exception,
    )


def test_hardware_is_always_available():
    manager = popart.DeviceManager()
    manager.setOnDemandAttachTimeout(1)
    assert [device.numIpus for device in manager.enumerateDevices(numIpus=4)] == [4]
    assert manager.createIpuModelDevice({"numIPUs": "2", "tilesPerIPU": 4}).numIpus == 2
    with manager.acquireAvailableDevice(
        numIpus=2,
        tilesPerIpu=0,
        pattern=popart.SyncPattern.Full,
        connectionType=popart.DeviceConnectionType.OnDemand,
        selectionCriterion=popart.DeviceSelectionCriterion.Random,
    ) as device:
        assert device.type is popart.DeviceType.Ipu and not device.isAttached
        assert device.tryAttachUntilTimeout() and device.isAttached
    assert not device.isAttached


def test_the_later_of_the_two_log_levels_wins(monkeypatch, tmp_path):
    monkeypatch.setattr(_logging, "_chosen", {})
    monkeypatch.delenv("POPART_LOG_LEVEL", raising=False)
    monkeypatch.setenv("POPART_LOG_DEST", str(tmp_path / "log"))
    logger = popart.getLogger()
    logger.info("hidden by default")
    logger.setLevel("DEBUG")
    logger.debug("first")
    monkeypatch.setenv("POPART_LOG_LEVEL", "ERR")
    logger.warn("hidden by the environment")
    logger.error("second")
    assert (tmp_path / "log").read_text() == "popxl DEBUG: first\npopxl ERR: second\n"
