"""A real kube-apiserver and etcd on loopback. No controller or kubelet acts on what they store."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import httpx

from baton.up.process import Process, reserve_port
from tests.helm.helm import helm, tool
from tests.support.cluster import wait_until

ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
INTEGER, SHARE = {"type": "integer"}, {"x-kubernetes-int-or-string": True}


def _fields(*required, **fields):
    return {"type": "object", "required": list(required), "properties": fields}


def _choice(*values):
    return {"type": "string", "enum": list(values)}


# A part of kubernetes-sigs/lws's API, after its Go types. A pod template is checked as a pod.
_GROUP = _fields(
    "workerTemplate",
    workerTemplate=ANYTHING,
    size=INTEGER,
    restartPolicy=_choice("RecreateGroupOnPodRestart", "None"),
)
_ROLLOUT = _fields(
    "type",
    type=_choice("RollingUpdate"),
    rollingUpdateConfiguration=_fields(maxUnavailable=SHARE, maxSurge=SHARE),
)
_SET = _fields(
    "leaderWorkerTemplate",
    replicas=INTEGER | {"default": 1},
    leaderWorkerTemplate=_GROUP,
    rolloutStrategy=_ROLLOUT,
    startupPolicy=_choice("LeaderCreated", "LeaderReady"),
)
CUSTOM_KINDS = {
    "ServiceMonitor": ("monitoring.coreos.com/v1", ANYTHING),
    "PrometheusRule": ("monitoring.coreos.com/v1", ANYTHING),
    "ScaledObject": ("keda.sh/v1alpha1", ANYTHING),
    "LeaderWorkerSet": ("leaderworkerset.x-k8s.io/v1", _fields(spec=_SET)),
}


class ApiServer:
    def __init__(self, url, token, kubeconfig):
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(
            base_url=url, headers=headers, verify=False, trust_env=False, timeout=60
        )
        self.helm = partial(helm, kubeconfig=kubeconfig)
        config = {
            "clusters": [
                {"name": "it", "cluster": {"server": url, "insecure-skip-tls-verify": True}}
            ],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        kubeconfig.touch(0o600)
        kubeconfig.write_text(json.dumps(config))

    def answers(self, path):
        with suppress(httpx.TransportError):
            return self.http.get(path).is_success

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def create(self, path, body, **query):
        response = self.http.post(path, json=body, params={"fieldValidation": "Strict", **query})
        assert response.is_success, response.text

    def add_namespace(self, name, security="privileged"):
        labels = {"pod-security.kubernetes.io/enforce": security}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def add_custom_kinds(self):
        paths = []
        for kind, (api, schema) in CUSTOM_KINDS.items():
            (group, version), plural = api.split("/"), f"{kind.lower()}s"
            served = {"name": version, "served": True, "storage": True}
            spec = {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
            }
            self.create(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
                {"metadata": {"name": f"{plural}.{group}"}, "spec": spec},
            )
            paths.append(f"/apis/{api}/{plural}")
        wait_until(lambda: all(map(self.answers, paths)), "the custom kinds")


@contextmanager
def running_apiserver(folder):
    with ExitStack() as stack:
        store, peer, port = (stack.enter_context(reserve_port()).getsockname()[1] for _ in range(3))
        etcd_url, token, key = f"http://127.0.0.1:{store}", secrets.token_hex(), folder / "key.pem"
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        etcd = [
            tool("etcd"),
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
            "--unsafe-no-fsync",
        ]
        apiserver = [
            tool("kube-apiserver"),
            f"--etcd-servers={etcd_url}",
            "--bind-address=127.0.0.1",
            f"--secure-port={port}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={folder}/certificates",
            f"--token-auth-file={folder}/tokens.csv",
            "--anonymous-auth=false",
            "--service-account-issuer=baton",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            # No controller is here to make each namespace's default account.
            "--disable-admission-plugins=ServiceAccount",
        ]
        log = []
        processes = [Process(command, {}, log.append) for command in (etcd, apiserver)]
        for process in processes:
            stack.callback(process.kill)
        server = ApiServer(f"https://127.0.0.1:{port}", token, folder / "kubeconfig")
        stack.enter_context(server.http)

        def ready():
            assert all(process.exit_code() is None for process in processes), "\n".join(log[-20:])
            return server.answers("/readyz")

        wait_until(ready, lambda: f"kube-apiserver: {log[-20:]}", 120)
        server.add_custom_kinds()
        yield server
