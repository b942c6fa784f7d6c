"""One small model with an adapter, served on the loopback address for all these tests."""

import contextlib
import threading
from types import SimpleNamespace

import openai
import pytest

import abele
from abele.server.app import create_app
from abele.server.guards import Access
from abele.server.listening import Listener, http_server
from tests.abele.adapters import with_random_adapter
from tests.abele.small_models import CHAT_TEMPLATE, make_model, make_tokenizer

CALLS = "{% for c in message.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
TEMPLATE = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}" + CHAT_TEMPLATE.replace(
    "{{ eos_token }}", CALLS + "{{ eos_token }}"
)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("server"), make_tokenizer()
    reference = make_model(root / "model", num_hidden_layers=1)
    adapted = with_random_adapter(make_model(root / "model", num_hidden_layers=1))
    adapted.save_pretrained(root / "adapter")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(root / "model")
    model = abele.load(root / "model", quantize=False, adapters={"tuned": root / "adapter"}, max_batch=4)
    return SimpleNamespace(root=root, model=model, reference=reference, adapted=adapted, tokenizer=tokenizer)


@pytest.fixture(scope="session")
def serving(small):
    @contextlib.contextmanager
    def serving(queue=64, **access):
        listener = Listener("127.0.0.1", 0, Access(**access))
        server = http_server(create_app(small.model, "models/small", Access(**access), queue))
        url, thread = listener.listen(), threading.Thread(target=listener.serve, args=[server])
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()

    return serving


@pytest.fixture(scope="session")
def url(serving):
    with serving() as url:
        yield url


@pytest.fixture(scope="session")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client
