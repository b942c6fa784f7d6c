import popdist


def test_there_is_one_instance():
    assert (popdist.isPopdistEnvSet(), popdist.getInstanceIndex(), popdist.getNumInstances()) == (False, 0, 1)
