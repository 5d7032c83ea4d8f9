"""The CPU example's containers, run as local processes: one router, one prefill and two decodes."""

import itertools
import json
import re
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from uuid import uuid4

import pytest
from prometheus_client.parser import text_string_to_metric_families

from common.wire.address import Address
from common.wire.proof import WrongKey
from common.wire.secret import Secret
from kvtransfer.gate import gate_proof
from tests.chaos import network
from tests.chaos.judge import shortfall
from tests.chaos.streams import Request
from tests.helm.helm import CHART, NAMESPACE, render, selects
from tests.helm.pods import Release
from tests.helm.prometheus import running_prometheus
from tests.support.client import MODEL_NAME, Client
from tests.support.cluster import wait_until
from tests.support.models import tiny_model
from tests.support.reference import TIE, Reference

pytestmark = pytest.mark.skipif(
    not network.inside(), reason="`make test-chart` runs these, where namespaces are permitted"
)

API_KEY = "a key for tests alone"
TOKENS = 24
MONITORING = {"serviceMonitor": {"enabled": True, "interval": "1s"}, "alerts": {"enabled": True}}


def manifest_for(model, *more):
    return render(
        "cpu",
        *more,
        model=str(model),
        servedModelName=MODEL_NAME,
        secrets={"apiKey": {"name": "keys"}},
        monitoring=MONITORING,
    )


@pytest.fixture(scope="module")
def starting(tmp_path_factory):
    etc, secrets = tmp_path_factory.mktemp("etc"), {"keys": {"api-key": API_KEY}}
    with closing(Release(manifest_for(tiny_model()), etc, secrets)) as release:
        release.start()
        yield release


@pytest.fixture(scope="module")
def prometheus(starting, tmp_path_factory):
    with running_prometheus(starting, tmp_path_factory.mktemp("prometheus")) as server:
        yield server


@pytest.fixture(scope="module")
def cases():
    return Reference(tiny_model()).cases([20, 150, 300], TOKENS)


@pytest.fixture(scope="module")
def release(starting, prometheus, cases):
    """It has served requests. Prometheus and the reference get ready while the pods start."""
    wait_ready(starting)
    client_of(starting).assert_right(cases)
    return starting


def client_of(release):
    return Client(f"http://{release.of('router')[0].address}", API_KEY)


def bearer(token):
    return {"headers": {"Authorization": f"Bearer {token}"}}


def wait_ready(release):
    def seen():
        listed = release.of("router")[0].get("/workers", **admin).raise_for_status().json()
        return {worker["address"] for worker in listed if worker["ready"]}

    admin = bearer(release.secrets["baton"]["admin-key"])
    for pod in release.pods:
        pod.wait_ready()
    workers = {pod.address for pod in release.of("prefill", "decode")}
    wait_until(lambda: seen() == workers, lambda: f"the router to see {workers}, not {seen()}")


def total(release, role, counter):
    token = bearer(Secret(release.secrets["baton"]["cluster-secret"]).http_token)
    return sum(pod.get("/stats", **token).json()[counter] for pod in release.of(role))


def test_the_pods_answer_their_probes_and_kv_moves_between_their_addresses(release):
    for pod in release.pods:
        assert all(map(pod.passes, ["startupProbe", "livenessProbe", "readinessProbe"]))
    assert total(release, "decode", "kv_bytes_received") > 0
    assert total(release, "decode", "prefill_tokens") == 0


def test_workers_serve_with_64_mb_of_dev_shm_and_injected_service_variables(release):
    for pod in release.of("prefill", "decode"):
        pid = pod.process.pid
        size = ["nsenter", f"--target={pid}", "--mount", "df", "--output=size", "-BM", "/dev/shm"]
        assert subprocess.check_output(size, text=True).split()[-1] == "64M"
        with open(f"/proc/{pid}/environ") as environment:
            assert "BATON_PORT=tcp://127.0.0.1:8000" in environment.read().split("\0")
    client_of(release).assert_right(Reference(tiny_model()).cases([1500], 4))


def test_the_keys_guard_the_router_and_the_workers(release):
    [router] = release.of("router")
    assert router.get("/v1/models").status_code == 401
    assert router.get("/workers", **bearer(API_KEY)).is_client_error
    assert release.of("decode")[0].get("/stats").status_code == 401


def test_helm_test_passes_with_the_key_and_fails_without(release):
    def run(template):
        pod = release.add(template)
        code = pod.exit_code()
        release.remove(pod)
        return code, " ".join(pod.log)

    template = release.manifest.one("Pod")
    code, log = run(template)
    assert (code, f"{MODEL_NAME} answered" in log) == (0, True)
    code, log = run(render("cpu").one("Pod"))
    assert (code, "answered 401" in log) == (1, True)


def test_the_policy_opens_each_listening_port_only_to_those_who_need_it(release):
    policy = release.manifest.one("NetworkPolicy")["spec"]

    def admits(labels, port):
        return any(
            ("from" not in rule or any(selects(p["podSelector"], labels) for p in rule["from"]))
            and ("ports" not in rule or port in [each["port"] for each in rule["ports"]])
            for rule in policy["ingress"]
        )

    [router], workers = release.of("router"), release.of("prefill", "decode")
    assert not selects(policy["podSelector"], router.labels)
    for pod in workers:
        sockets = subprocess.check_output([*pod.launcher, "ss", "-Hltn"], text=True)
        ports = {int(line.split()[3].rpartition(":")[2]) for line in sockets.splitlines()}
        stranger = pod.labels | {"app.kubernetes.io/instance": "another"}
        assert selects(policy["podSelector"], pod.labels)
        assert ports > set(pod.ports.values()), "Mooncake listens too"
        assert all(admits(peer.labels, port) for peer in workers for port in ports)
        assert {port for port in ports if admits(router.labels, port)} == set(pod.ports.values())
        assert {port for port in ports if admits(stranger, port)} == {pod.ports["http"]}


def test_without_the_policy_only_guarded_ports_accept(release):
    """Nothing enforces the policy here, as on the host's network."""
    for pod in release.of("prefill", "decode"):
        sockets = subprocess.check_output([*pod.launcher, "ss", "-Hltn"], text=True)
        accepting = set()
        for port in {int(line.split()[3].rpartition(":")[2]) for line in sockets.splitlines()}:
            with suppress(ConnectionRefusedError), socket.create_connection((pod.host, port)):
                accepting.add(port)

        [gate] = [Address(pod.host, port) for port in accepting - set(pod.ports.values())]
        with pytest.raises(WrongKey):
            gate_proof(None, gate).connect(gate)


def autoscaler_queries():
    roles = "prefill.autoscaling.enabled=true,decode.autoscaling.enabled=true"
    manifest = manifest_for("model", f"--set={roles},autoscaler.prometheusUrl=http://prometheus")
    scalers = manifest.all("ScaledObject").values()
    return [trigger["metadata"]["query"] for s in scalers for trigger in s["spec"]["triggers"]]


def test_every_metric_that_the_dashboard_alerts_and_autoscalers_name_exists(release):
    texts = [pod.get("/metrics").text for pod in release.pods]
    families = [family for text in texts for family in text_string_to_metric_families(text)]
    exported = {sample.name for family in families for sample in family.samples}
    sources = {
        "dashboard": (CHART / "files" / "dashboard.json").read_text(),
        "alerts": json.dumps(release.manifest.one("PrometheusRule")),
        "autoscalers": " ".join(autoscaler_queries()),
    }

    for source, text in sources.items():
        named = set(re.findall(r"\bbaton_\w+", text))
        assert named, source
        assert named - exported == set(), source


def test_prometheus_finds_what_the_autoscalers_and_alerts_select(release, prometheus):
    queries = autoscaler_queries()
    [group] = release.manifest.one("PrometheusRule")["spec"]["groups"]
    selectors = set(re.findall(r"\w+\{.*?\}", " ".join(rule["expr"] for rule in group["rules"])))
    # A series of requests with some status exists only once one has ended with it.
    selectors = {each for each in selectors if "status" not in each}

    def missing():
        return [query for query in [*queries, *selectors] if not prometheus.values(query)]

    wait_until(lambda: not missing(), lambda: f"results for {missing()}")
    assert [len(prometheus.values(query)) for query in queries] == [1, 1, 1]
    assert selectors

    def health():
        [loaded] = prometheus.ask("rules")["groups"]
        return [rule["health"] for rule in loaded["rules"]]

    wait_until(lambda: "unknown" not in health(), "each rule's first evaluation")
    assert health() == ["ok"] * len(group["rules"])
    outages = {"BatonNoRouter", "BatonNoDecodeWorker", "BatonNoPrefillWorker", "BatonRequestsFail"}
    wait_until(lambda: not prometheus.alerts() & outages, "the alerts of the start-up to end")


def test_the_dashboard_finds_every_role_and_its_queries_are_valid(release, prometheus):
    text = (CHART / "files" / "dashboard.json").read_text()
    queries = [json.loads(each) for each in re.findall(r'"expr": *("(?:[^"\\]|\\.)*")', text)]
    [jobs] = [v["query"] for v in json.loads(text)["templating"]["list"] if v["name"] == "job"]
    series = re.fullmatch(r"label_values\((.*), job\)", jobs)[1]
    match = {"match[]": series.replace("$namespace", NAMESPACE)}
    wanted = ["baton-decode", "baton-prefill", "baton-router"]

    wait_until(lambda: prometheus.ask("label/job/values", **match) == wanted, "the three jobs")

    def answered(namespace):
        filled = [re.sub(r"\$__\w+", "1m", q).replace("$job", "|".join(wanted)) for q in queries]
        return {q for q in filled if prometheus.values(q.replace("$namespace", namespace))}

    # Those that compare with 0 show only faults.
    expected = sum(not query.endswith("> 0") for query in queries)
    wait_until(lambda: len(answered(NAMESPACE)) >= expected > 0, "a result for every panel")
    assert not answered("another"), "releases of one name in two namespaces have the same jobs"


@contextmanager
def load(release, prompts):
    """Yields the list of each finished stream's prompt number and tokens. None may fail."""
    client, stop, finished = client_of(release), threading.Event(), []

    def send(number):
        # Paced, so that the replacements get some of the machine to start on.
        while not stop.wait(0.3):
            output = client.complete(prompts[number], TOKENS, True, cache_salt=uuid4().hex)
            finished.append((number, output.tokens))

    with ThreadPoolExecutor(len(prompts)) as pool:
        senders = [pool.submit(send, number) for number in range(len(prompts))]
        try:
            yield finished
        finally:
            stop.set()
            for sender in senders:
                sender.result()


def roll(release, manifest, finished):
    """As Deployments without surge do: both roles at once, and in each a pod ends before the next
    starts. Some requests stand in for `minReadySeconds`."""

    def serve_a_few():
        wanted = len(finished) + 6
        wait_until(lambda: len(finished) >= wanted, "requests to finish", 120)

    for turn in itertools.zip_longest(release.of("prefill"), release.of("decode")):
        serve_a_few()
        old = list(filter(None, turn))
        for pod in old:
            pod.terminate()
        for pod in old:
            assert pod.exit_code() == 0
            release.remove(pod)
            release.add(manifest.deployment(pod.role)["template"])
        wait_ready(release)
    serve_a_few()


def test_replacing_every_worker_under_load_fails_no_request(release, cases):
    before = set(release.of("prefill", "decode"))

    with load(release, [case.prompt for case in cases]) as finished:
        roll(release, release.manifest, finished)

    assert not before & set(release.pods)
    assert all(tokens == cases[number].expected for number, tokens in finished)
    assert total(release, "decode", "kv_bytes_received") > 0


def test_rolling_to_other_weights_answers_each_request_from_one_checkpoint(release, cases):
    successor = tiny_model(seed=1)
    reference = Reference(successor)

    with load(release, [case.prompt for case in cases]) as finished:
        roll(release, manifest_for(successor), finished)

    newer = {
        (number, tuple(tokens)) for number, tokens in finished if tokens != cases[number].expected
    }
    assert {number for number, _ in newer} == set(range(len(cases)))
    for number, tokens in newer:
        request = Request(tuple(cases[number].prompt), TOKENS, None)
        assert shortfall(reference, request, list(tokens)) <= TIE
    client_of(release).assert_right(reference.cases([20, 150], TOKENS))


def test_with_no_decode_worker_the_router_lives_on_and_an_alert_says_so(release, prometheus):
    [router] = release.of("router")

    for pod in release.of("decode"):
        release.remove(pod)

    wait_until(lambda: "BatonNoDecodeWorker" in prometheus.alerts(), "the alert")
    assert router.passes("livenessProbe")
    assert not router.passes("readinessProbe")
