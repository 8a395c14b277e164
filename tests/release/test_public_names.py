"""The names that releases 0.1.0 and 0.2.0 made public still work. A later release may add to them."""

import dataclasses
import functools
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import httpx
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import runtime
from runtime import ChatOptions, InputError, NumericError, PackageError, StillframeError
from runtime.cluster import application
from tests.release.calls import FOLDERS, OUTSIDE, picture, user

# runpy warns of a module that another test has imported.
pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")

ROOT = Path(__file__).parents[2]
EXPORTS = {
    "runtime": "Answer ChatOptions Delta Engine InputError NumericError PackageError Reply StillframeError Token Usage "
    "ToolCall",
    "runtime.cluster": "application",
    "compile.inspect": "Inspection Table",
}


def _choose(
    self, image, question, choices, *, instruction=None, list_choices=True, region=None, max_pixels=None, camera=None
): ...
def _choose_many(
    self, image, questions, *, instruction=None, list_choices=True, region=None, max_pixels=None, camera=None
): ...


SIGNATURES = {
    "runtime:Engine.load": lambda folder: ...,
    "runtime:Engine.choose": _choose,
    "runtime:Engine.choose_many": _choose_many,
    "runtime:Engine.embed": lambda self, inputs, *, instruction=None, dimensions=None: ...,
    "runtime:Engine.chat": lambda self, messages, **options: ...,
    "runtime:Engine.chat_many": lambda self, conversations, **options: ...,
    "runtime:Engine.stream": lambda self, messages, **options: ...,
    "runtime:Engine.close": lambda self: ...,
    "runtime:Answer": lambda choice, probabilities, mass, reused=0.0: ...,
    "runtime:Delta": lambda text, reasoning, token, finish_reason, usage, tool_calls=(), index=0: ...,
    "runtime:Reply": lambda text, tokens, finish_reason, usage, reasoning="", tool_calls=(), others=(): ...,
    "runtime:ToolCall": lambda id, name, arguments: ...,
    "runtime:Token": lambda id, text, bytes, logprob, top_logprobs=(): ...,
    "runtime:Usage": lambda prompt_tokens, cached_tokens, completion_tokens: ...,
    "runtime:InputError": lambda message, param=None: ...,
    "runtime.cluster:application": lambda arguments: ...,
    "compile.backends:Exportable.export": lambda self, device: ...,
    "compile.inspect:Inspection": lambda folder: ...,
    "compile.inspect:Inspection.programs": lambda self: ...,
    "compile.inspect:Inspection.kernels": lambda self: ...,
    "compile.inspect:Inspection.calls": lambda self, kind, size=None: ...,
    "compile.inspect:Inspection.buffers": lambda self, kind, size=None: ...,
    "compile.inspect:Inspection.fused": lambda self, kernel: ...,
    "compile.inspect:Inspection.draw": lambda self, kind, size=None: ...,
    "compile.inspect:Inspection.profile": lambda self, image=None, question="What is happening here?": ...,
    "compile.inspect:Inspection.roofline": lambda self, profile: ...,
}
CHAT_OPTIONS = """
    max_tokens stop stop_token_ids ignore_eos temperature top_k top_p min_p seed logit_bias frequency_penalty
    presence_penalty repetition_penalty top_logprobs response_format chat_template_kwargs mm_processor_kwargs
    skip_special_tokens tools tool_choice parallel_tool_calls n
"""
KEYS = """
    model=qwen3-vl-2b model.source= model.weights=pretrained workload=score backend=auto vision.backend= vision.device=
    language.backend= language.device= device=auto dtype=auto quantize=none shapes.images=[1280x720] shapes.max_pixels=
    output= jobs= frames= max_frames=32 prompt.question= prompt.choices=[yes,no] prompt.instruction=
    shapes.text_tokens=256 cache_dtype=auto shapes.context=4096 shapes.batch=8 shapes.cache_tokens= shapes.video_fps=2
    shapes.video_frames=768 shapes.video_pixels= model.base= tensor_parallel=1 multiprocessors= shapes.cameras=0
"""
VALUES = {
    "model": """
        qwen3-0.6b qwen3-0.6b-fp8 qwen3-0.6b-gptq-int4 qwen3-0.6b-gptq-int8 qwen3-1.7b qwen3-4b qwen3-8b qwen3-vl-2b
        qwen3-vl-4b qwen3-vl-4b-fp8 qwen3-vl-8b smollm2-135m smolvlm-256m qwen3-vl-2b-thinking qwen3-vl-32b
        qwen3-embedding-0.6b qwen3-embedding-4b qwen3-embedding-8b qwen3-vl-embedding-2b qwen3-vl-embedding-8b
        qwen3-reranker-0.6b qwen3-reranker-4b qwen3-reranker-8b qwen3-vl-reranker-2b qwen3-vl-reranker-8b
    """,
    "model.weights": "pretrained random",
    "workload": "score chat throughput embed",
    "backend": "auto tensorrt inductor eager triton",
    "device": "auto cpu cuda",
    "dtype": "auto float16 bfloat16 float32",
    "quantize": "none int8 int4",
}
SERVER_FLAGS = """
    --host --port --max-wait --max-queue --max-queue-mb --max-drain --api-key --allow-media-host --allow-origin
"""
# Each is `python -m MODULE`, and the script `stillframe-` with the module's last word.
COMMANDS = {
    "compile": KEYS,
    "compile.bench": "--engines --duration --text-tokens --new-tokens --clients --soak --json --rates --image "
    "--max-wait --frontends --multiprocessors",
    "compile.cache": "list prune build",
    "compile.evaluate": "--choices --region --max-pixels --instruction --no-list-choices --alert --precision --recall "
    "--plot --json",
    "compile.fit": f"qps= headroom=15% duration=60 plot=fit.png clip= clip_seconds=60 {KEYS}",
    "compile.inspect": "--program --kernel --profile --plot --json",
    "runtime.ask": "--choices --instruction --no-list-choices --max-tokens --temperature --no-thinking --json --region",
    "runtime.cluster": f"{SERVER_FLAGS} --replicas --address",
    "runtime.doctor": "--help",
    "runtime.serve": f"{SERVER_FLAGS} --frontends --cameras",
    "runtime.watch": "--choices --question --instruction --no-list-choices --changes --live --size --cameras --exact",
}
ROUTES = """
    /v1/decisions /v1/chat/completions /v1/completions /v1/models /v1/models/{id} /health /metrics /v1/embeddings
    /v1/rerank /embeddings /props /v1/cameras /v1/cameras/{name}/frame /v1/events/{id}/frame
"""
# By their place in a site's file.
SITE_KEYS = {
    "": "name cameras events",
    "events": "folder max_mb webhook mqtt",
    "cameras porch": "source questions rate instruction size live",
    "cameras porch questions door": "ask choices list_choices region max_pixels alert",
    "cameras porch questions door alert": "choice above for below end_after",
}
# A sample's name, and the values of its labels.
METRICS = {
    "stillframe_requests_total": {"route": "/v1/decisions /v1/chat/completions /v1/completions", "status": "200"},
    "stillframe_tokens_total": {"kind": "prompt cached completion"},
    "stillframe_request_seconds_bucket": {"route": "/v1/chat/completions", "le": "+Inf"},
    "stillframe_wait_seconds_bucket": {"le": "+Inf"},
    "stillframe_first_token_seconds_bucket": {"le": "+Inf"},
    "stillframe_requests_in_progress": {},
    "stillframe_queue_requests": {},
    "stillframe_queue_bytes": {},
    "stillframe_batch_size": {},
    "stillframe_workers": {},
    "stillframe_frontends": {},
    "stillframe_steps_total": {},
    "stillframe_step_sequences_total": {},
    "stillframe_preemptions_total": {},
    "stillframe_cache_pages": {"state": "used total"},
    "stillframe_step_tokens_total": {"kind": "real padding"},
    "stillframe_refusals_total": {"reason": "wait queue_requests queue_bytes deadline fetches draining api_key memory"},
    "stillframe_stage_seconds_total": {"stage": "prepare queue device_vision device_prefill device_decode engine http"},
    "process_resident_memory_bytes": {},
}


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs `python -m MODULE`, or a script's function, in this process. Gives its output, or its error's message."""

    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["stillframe", *map(str, arguments)])
        try:
            command() if callable(command) else runpy.run_module(command, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                return f"{stop.code}"
        return capsys.readouterr().out

    return run


def words(text):
    return {word.rstrip(",.;:") for word in text.split()}


@pytest.mark.parametrize("module", EXPORTS)
def test_a_module_exports_its_names(module):
    assert set(resolve_name(module).__all__) >= words(EXPORTS[module])
    assert all(resolve_name(f"{module}:{name}") for name in EXPORTS[module].split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_keeps_its_arguments_and_any_new_one_is_optional(name):
    released, today = inspect.signature(SIGNATURES[name]).parameters, inspect.signature(resolve_name(name)).parameters
    for place, (key, old) in enumerate(released.items()):
        assert (today[key].kind, today[key].default) == (old.kind, old.default), key
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(today).index(key) == place, key
    added = [new for key, new in today.items() if key not in released]
    assert all(new.default is not new.empty or new.kind == new.VAR_KEYWORD for new in added)


@pytest.mark.parametrize("name", ["Answer", "Delta", "Reply", "Token", "ToolCall", "Usage"])
def test_a_result_is_a_dataclass_with_its_fields(name):
    fields = {field.name for field in dataclasses.fields(getattr(runtime, name))}
    assert fields >= inspect.signature(SIGNATURES[f"runtime:{name}"]).parameters.keys()


def test_a_reply_is_also_a_message():
    assert runtime.Reply("Hi", (), "stop", runtime.Usage(1, 0, 1)).message == {"role": "assistant", "content": "Hi"}


def test_every_chat_option_is_there_and_optional():
    assert ChatOptions.__optional_keys__ >= words(CHAT_OPTIONS) and not ChatOptions.__required_keys__


def test_the_errors_keep_their_bases():
    assert all(issubclass(error, StillframeError) for error in (InputError, NumericError, PackageError))
    assert issubclass(InputError, ValueError) and InputError("Too long.", "messages").param == "messages"


def test_a_table_is_a_list_and_a_block_has_a_name():
    assert issubclass(resolve_name("compile.inspect:Table"), list)
    assert "name" in resolve_name("compile.backends:Exportable").__annotations__


def test_the_ray_application_takes_the_servers_flags():
    def refusal(**arguments):  # Having no replicas stops it before it needs Ray.
        with pytest.raises(StillframeError) as caught:
            application({"package": "door", "replicas": 0, **arguments})
        return str(caught.value)

    bounds = {"max_wait": 2, "max_queue": 8, "max_queue_mb": 64, "max_drain": 5, "allow_origin": ["*"]}
    assert refusal(**bounds, api_key="key", allow_media_host=["camera.test"]) == refusal() != refusal(unknown=1)


@pytest.mark.parametrize("module", COMMANDS)
def test_a_command_and_its_script_list_their_flags_and_keys(run, module):
    name = f"stillframe-{module.rpartition('.')[2]}"
    script = re.search(rf'^{name} = "(.+)"$', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert words(run(module, "--help")) >= words(COMMANDS[module])
    assert words(run(resolve_name(script[1]), "--help")) >= words(COMMANDS[module])


def test_the_cache_is_pruned_by_days(run):
    assert "--days" in words(run("compile.cache", "prune", "--help"))


@pytest.mark.parametrize("key", VALUES)
def test_a_wrong_value_of_a_key_is_refused_with_the_right_ones(run, key):
    assert words(run("compile", f"{key}=wrong")) >= words(VALUES[key])


def test_the_kv_cache_may_be_fp8(run):
    assert words(run("compile", "workload=chat", "cache_dtype=wrong")) >= {"auto", "fp8"}


def test_the_compiler_finds_an_outside_backend_by_its_entry_point(run, monkeypatch):
    monkeypatch.syspath_prepend(OUTSIDE)
    assert "outside" in words(run("compile", "backend=wrong"))


@pytest.mark.parametrize("half", ["lowering", "loading"])
def test_the_example_backend_needs_no_more_than_the_release_asked_for(half):
    """Other tests build and serve with the example, so it would have to grow with anything new that is required."""

    def provided(path):
        own = runpy.run_path(str(path), run_name=half).items()
        constants = {name: None for name, _ in own if name.isupper() and not name.startswith("_")}
        functions = {name: x for name, x in own if inspect.isfunction(x) and x.__module__ == half and name[0] != "_"}
        return constants | {name: list(inspect.signature(x).parameters) for name, x in functions.items()}

    example = ROOT / "examples/backend/stillframe_exported" / f"{half}.py"
    assert provided(example) == provided(OUTSIDE / f"outside_{half}.py")


def test_the_environment_says_where_the_cache_lies(run, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "shared"))
    monkeypatch.setenv("STILLFRAME_CACHE", str(tmp_path / "own"))
    assert str(tmp_path / "own") in run("compile.cache", "list")
    monkeypatch.delenv("STILLFRAME_CACHE")
    assert str(tmp_path / "shared/stillframe") in run("compile.cache", "list")


def test_a_command_defaults_to_the_package_that_the_state_folder_names(run, frozen, monkeypatch, tmp_path):
    (tmp_path / "stillframe").mkdir()
    (tmp_path / "stillframe/last-built").write_text(str(frozen / "smolvlm"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert "tiny-smolvlm" in run("compile.inspect")


@pytest.fixture
def site(run, frozen, tmp_path):
    """Watches a site of one picture, with a wrong key at a place in its file if one is given."""

    def watch(wrong=None):
        door = {"ask": "Is it open?", "alert": {"choice": "yes", "above": 0}}
        keys = {"cameras": {"porch": {"source": "a.png", "questions": {"door": door}}}, "events": {"folder": "events"}}
        if wrong is not None:
            functools.reduce(dict.get, wrong.split(), keys)["wrong"] = 1
        Image.fromarray(picture()).save(tmp_path / "a.png")
        (tmp_path / "site.yaml").write_text(json.dumps(keys))
        return run("runtime.watch", frozen / "cameras", "--cameras", tmp_path / "site.yaml")

    return watch


@pytest.mark.parametrize("place", SITE_KEYS)
def test_a_wrong_key_of_a_site_is_refused_with_the_right_ones(site, place):
    assert words(site(wrong=place)) >= words(SITE_KEYS[place])


def test_a_sites_lines_and_events_keep_their_fields(site):
    line = json.loads(site())
    assert line.keys() >= {"camera", "answers", "alerts", "events"}
    assert line["answers"]["door"].keys() >= {"choice", "probabilities", "mass", "reused"}
    assert line["events"][0].keys() >= {"id", "camera", "question", "state", "choice", "probability", "time"}


@pytest.fixture(scope="module")
def client(frozen):
    """Of a real server of the frozen chat package, whose key comes from the environment."""
    command = [sys.executable, "-m", "runtime.serve", frozen / "chat", "--port", "0"]
    environment = os.environ | {"STILLFRAME_API_KEY": "key"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("Serving ")).split()[-1]
            with httpx.Client(base_url=url, headers={"authorization": "Bearer key"}, timeout=60, trust_env=False) as c:
                yield c
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def posted(client):
    greedy = {"temperature": 0, "max_tokens": 8}
    bodies = {
        "/v1/decisions": {"input": "A door.", "questions": [{"type": "predicate", "instructions": "Is it open?"}]},
        "/v1/chat/completions": {"messages": user(), **greedy},
        "/v1/completions": {"prompt": "The sky is", **greedy},
        "/v1/rerank": {"query": "A door", "documents": ["A van"]},
    }
    return {route: client.post(route, json=body).raise_for_status().json() for route, body in bodies.items()}


@pytest.mark.parametrize("route", ["/", "/health", "/metrics", "/v1/models", "/props", "/v1/cameras"])
def test_a_route_answers_get(client, route):
    assert client.get(route).status_code == 200


def test_a_wrong_route_is_refused_with_the_right_ones(client):
    assert words(client.get("/wrong").json()["error"]["message"]) >= words(ROUTES)


def test_the_routes_that_answer_post_keep_their_fields(posted):
    assert posted["/v1/rerank"]["results"][0].keys() >= {"index", "relevance_score", "document"}
    assert posted["/v1/decisions"]["answers"][0].keys() >= {"type", "probability", "mass"}
    assert posted["/v1/completions"]["choices"][0].keys() >= {"text", "finish_reason"}
    assert posted["/v1/chat/completions"]["usage"]["prompt_tokens_details"].keys() >= {"cached_tokens"}


def test_the_server_replies_as_the_release_did(posted):
    expected, found = json.loads((FOLDERS["chat"] / "chat.json").read_text())["greedy"], posted["/v1/chat/completions"]
    assert found["choices"][0]["message"]["content"] == expected["text"]
    assert found["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]


def test_the_key_in_the_environment_guards_the_server(client):
    assert client.get("/v1/models", headers={"authorization": "Bearer wrong"}).status_code == 401


@pytest.mark.usefixtures("posted")
def test_the_metrics_keep_their_names_and_labels(client):
    families = list(text_string_to_metric_families(client.get("/metrics").text))
    assert "stillframe_rank_memory_bytes" in {family.name for family in families}  # Only a split package has samples.
    samples = [sample for family in families for sample in family.samples]
    assert {sample.name for sample in samples} >= METRICS.keys()
    for name, labels in METRICS.items():
        for label, values in labels.items():
            assert {sample.labels.get(label) for sample in samples if sample.name == name} >= words(values), name
