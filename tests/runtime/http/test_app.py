import http.client
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from runtime.errors import NumericError
from runtime.responder import Responder
from tests.support.odd_pictures import data_url, saved, scene
from tests.support.serving import CHAT, HELLO, connected, figures, settled


def test_the_model_is_listed_with_its_longest_prompt(client, qwen_engine, responder):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == (qwen_engine.name, responder.manifest.model.layout.max_tokens + 256)
    assert model.max_model_len >= (512 // 32) * (320 // 32) + 256


def test_health_is_200_only_while_the_engine_can_answer(qwen_package):
    responder = Responder(qwen_package)
    with connected(responder) as raw:
        assert raw.get("/health").status_code == 200
        responder.close()
        for response in (raw.get("/health"), raw.post(CHAT, json=HELLO)):
            assert (response.status_code, response.json()["error"]["type"]) == (503, "server_error")


def test_metrics_count_requests_times_and_tokens(raw):
    before = settled(raw)
    usage = raw.post(CHAT, json=HELLO).json()["usage"]
    raw.post(CHAT, json={})
    grown = {key: value - before.get(key, 0) for key, value in figures(raw).items()}
    assert grown["requests_total", CHAT, "200"] == grown["requests_total", CHAT, "400"] == 1
    assert grown["request_seconds_count", CHAT] == 1
    assert grown["tokens_total", "prompt"] == usage["prompt_tokens"]
    assert grown["tokens_total", "completion"] == 1
    assert grown["requests_in_progress",] == 0


@pytest.mark.parametrize(("method", "path", "status"), [("POST", "/chat/completions", 404), ("GET", CHAT, 405)])
def test_a_wrong_route_lists_the_right_ones(raw, method, path, status):
    response = raw.request(method, path)
    assert response.status_code == status
    assert f"POST {CHAT}, POST /v1/completions, GET /v1/models" in response.json()["error"]["message"]


def test_an_overflow_is_a_500_with_its_remedy_and_is_not_retried(client, responder, monkeypatch, caplog):
    calls = []

    def overflow(job):
        calls.append(job)
        raise NumericError("Rebuild with dtype=bfloat16.")

    monkeypatch.setattr(responder, "score", overflow)
    with pytest.raises(openai.InternalServerError, match="dtype=bfloat16"):
        client.with_options(max_retries=2).chat.completions.create(model="any", **HELLO)
    assert len(calls) == 1
    assert "Traceback" not in caplog.text


def test_a_fault_of_ours_goes_to_the_log_and_not_to_the_client(raw, responder, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(responder, "score", lambda job: {}["a detail"])
        response = raw.post(CHAT, json=HELLO)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "a detail" in caplog.text and "a detail" not in response.text
    assert raw.post(CHAT, json=HELLO).status_code == 200


def test_a_client_that_leaves_mid_body_logs_nothing(responder, caplog):
    with connected(responder) as raw:
        connection = http.client.HTTPConnection(raw.base_url.host, raw.base_url.port, timeout=60)
        connection.request("POST", CHAT, body=b"{", headers={"Content-Length": "100"})
        assert raw.get("/health").status_code == 200
        connection.close()
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


def test_later_requests_are_prepared_and_health_answers_while_the_device_is_busy(raw, responder, monkeypatch):
    prepared, free, score = threading.Semaphore(0), threading.Event(), responder.score

    def busy(job):
        prepared.release()
        free.wait()
        return score(job)

    settled(raw)
    monkeypatch.setattr(responder, "score", busy)
    with ThreadPoolExecutor(3) as pool:
        requests = [pool.submit(raw.post, CHAT, json=HELLO) for _ in range(3)]
        try:
            assert all(prepared.acquire(timeout=60) for _ in requests)
            assert raw.get("/health").status_code == 200
            assert figures(raw)["requests_in_progress",] == 3
        finally:
            free.set()
    assert [request.result().status_code for request in requests] == [200] * 3


def test_concurrent_requests_each_get_their_own_answer(raw):
    def logprob(seed):
        picture = {"type": "image_url", "image_url": data_url(saved(scene(96 + 16 * seed, 64, seed)))}
        response = raw.post(CHAT, json={"messages": [{"role": "user", "content": [picture]}], "logprobs": True})
        return response.json()["choices"][0]["logprobs"]["content"][0]["logprob"]

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(logprob, range(12)))
    assert together == pytest.approx([logprob(seed) for seed in range(12)], abs=1e-4)
