"""A kubelet's part: runs rendered containers as local processes.

Each has its own network namespace and address, the rendered command, environment, user and mounts,
and a hosts file that stands in for the cluster's DNS. This checkout stands in for the image.
"""

import base64
import math
import os
import re
import shlex
import signal
import sys
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import httpx

from baton.up.process import Process
from tests.chaos.network import Network
from tests.helm.helm import NAMESPACE, ROOT, replica, selects
from tests.support.cluster import START_SECONDS, wait_until

IMAGE_ENV = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "USER": "baton",
}
# The chart turns service links off, but Baton must start with them too.
SERVICE_LINKS = {"BATON_PORT": "tcp://127.0.0.1:8000", "BATON_SERVICE_HOST": "127.0.0.1"}
HOSTS_BYTES = 4096
# One client, since making one takes longer than a request. Like a kubelet, it keeps no connection.
HTTP = httpx.Client(headers={"Connection": "close"}, verify=False, trust_env=False, timeout=30)


class Pod:
    def __init__(self, template, host):
        self.labels, self.spec, self.host = template["metadata"]["labels"], template["spec"], host
        [self.container] = self.spec["containers"]
        self.role = self.container["name"]
        self.ports = {p["name"]: p["containerPort"] for p in self.container.get("ports", [])}
        self.address = f"{host}:{self.ports.get('http')}"
        self.launcher, self.log, self.process = [], [], None

    def start(self, secrets, etc):
        env = IMAGE_ENV | SERVICE_LINKS
        env |= {each["name"]: self._value(each, secrets) for each in self.container.get("env", [])}
        words = [_expand(word, env) for word in self.container["command"] + self.container["args"]]
        context = self.spec["securityContext"]
        user = [f"--map-user={context['runAsUser']}", f"--map-group={context['runAsGroup']}"]
        script = "\n".join([*self._mounts(etc), "cd /", 'exec "$@"'])
        mounted = ["unshare", "--mount", "sh", "-ec", script, "sh"]
        command = [*self.launcher, *mounted, "unshare", *user, *words]
        self.process = Process(command, env, self._on_line)
        return self

    def get(self, path, **options):
        return HTTP.get(f"http://{self.address}{path}", **options)

    def passes(self, probe):
        assert self.process.exit_code() is None, "\n".join(self.log[-20:])
        request = self.container[probe]["httpGet"]
        url = f"http://{self.host}:{self.ports[request['port']]}{request['path']}"
        with suppress(httpx.TransportError):
            return HTTP.get(url).is_success

    def wait_ready(self):
        for probe in "startupProbe", "readinessProbe":
            wait_until(partial(self.passes, probe), f"{self.role}'s {probe}", START_SECONDS)

    def terminate(self):
        self.process.signal(signal.SIGTERM)

    def exit_code(self):
        """None if it outlasts its grace period."""
        return self.process.exit_code(self.spec.get("terminationGracePeriodSeconds", 120))

    def _value(self, variable, secrets):
        match variable:
            case {"value": value}:
                return value
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return secrets[name][key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return self.host
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                return self.labels[re.fullmatch(r"metadata\.labels\['(.+)'\]", path)[1]]
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu", "divisor": "1"}}}:
                return str(math.ceil(float(self.container["resources"]["requests"]["cpu"])))
        raise AssertionError(f"cannot provide {variable}")

    def _mounts(self, etc):
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        for file in etc.iterdir():
            yield f"mount --bind {shlex.quote(str(file))} /etc/{file.name}"
        yield "mount -t tmpfs image /var/cache"
        for mount in self.container.get("volumeMounts", []):
            path, limit = mount["mountPath"], volumes[mount["name"]]["emptyDir"].get("sizeLimit")
            size = f"-o size={limit.removesuffix('i')}" if limit else ""
            if any(Path(needed).is_relative_to(path) for needed in (ROOT, sys.base_prefix)):
                yield f"mount --bind {path} {path}"
            else:
                yield f"mkdir -p {path}; mount -t tmpfs {size} volume {path}"
        if self.container["securityContext"]["readOnlyRootFilesystem"]:
            yield "mount -o remount,bind,ro /"

    def _on_line(self, line):
        self.log.append(line)
        print(f"{self.role} {self.host} | {line}")


class Release:
    """The pods of a manifest. `secrets` are those that exist beside the manifest's own."""

    def __init__(self, manifest, folder, secrets):
        self.manifest, self.pods = manifest, []
        self.secrets = secrets | {
            name: {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            for name, secret in manifest.all("Secret").items()
        }
        self._network, self._etc = _network(), folder
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (folder / "host.conf").write_text("multi on\n")
        (folder / "hosts").touch()

    def start(self):
        for workload in self.manifest.workloads().values():
            for number in range(workload["spec"]["replicas"]):
                for template in replica(workload, number):
                    self.add(template)

    def add(self, template):
        pod = self._network.add(partial(Pod, template))
        self.pods.append(pod)
        self._publish()
        return pod.start(self.secrets, self._etc)

    def remove(self, pod):
        pod.process.kill()
        self.pods.remove(pod)
        self._publish()

    def close(self):
        for pod in self.pods:
            pod.process.kill()

    def of(self, *roles):
        return [pod for pod in self.pods if pod.role in roles]

    def behind(self, service):
        selector = {"matchLabels": service["spec"]["selector"]}
        return [pod for pod in self.pods if selects(selector, pod.labels)]

    def _publish(self):
        lines = ["127.0.0.1 localhost"]
        for name, service in self.manifest.all("Service").items():
            lines += [f"{pod.host} {name}.{NAMESPACE}.svc" for pod in self.behind(service)]
        for pod in self.pods:
            if subdomain := pod.spec.get("subdomain"):
                lines.append(f"{pod.host} {pod.spec['hostname']}.{subdomain}.{NAMESPACE}")
        # A mounted file cannot be replaced by renaming, and must never be seen empty.
        with (self._etc / "hosts").open("r+") as hosts:
            hosts.write("\n".join(lines).ljust(HOSTS_BYTES, "\n"))


@cache
def _network():
    """A process has one bridge, which all its releases share."""
    return Network()


def _expand(word, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", word)
