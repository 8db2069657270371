"""Network namespaces as hosts. They have no route to anything but each other. It needs root, and iproute2."""

import contextlib
import json
import os
import subprocess
import uuid


def ip(*arguments):
    return subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def namespace():
    """Gives the name of a new one, which has only loopback."""
    name = f"tf-trainer-{os.getpid()}-{uuid.uuid4().hex[:6]}"
    ip("netns", "add", name)
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        ip("netns", "delete", name)


class Network(contextlib.ExitStack):
    """Hosts that veth pairs join to one bridge, which is in a namespace too."""

    def __init__(self, hosts):
        super().__init__()
        self.addresses = [f"10.77.0.{host + 1}:2222" for host in range(hosts)]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._switch = stack.enter_context(namespace())
            ip("-n", self._switch, "link", "add", "switch", "up", "type", "bridge")
            self.hosts = [stack.enter_context(namespace()) for _ in self.addresses]
            for index, (host, address) in enumerate(zip(self.hosts, self.addresses, strict=True)):
                ip("-n", self._switch, "link", "add", f"port{index}", "type", "veth", "peer", "eth0", "netns", host)
                ip("-n", self._switch, "link", "set", f"port{index}", "master", "switch", "up")
                ip("-n", host, "address", "add", f"{address.partition(':')[0]}/24", "dev", "eth0")
                ip("-n", host, "link", "set", "eth0", "up")
            self.push(stack.pop_all())
        return self

    def cut(self, host):
        """At the switch, so that packets vanish and neither end is told."""
        ip("-n", self._switch, "link", "set", f"port{host}", "nomaster")

    def mend(self, host):
        ip("-n", self._switch, "link", "set", f"port{host}", "master", "switch")


def bytes_sent():
    """By the host that this process is on, with all headers."""
    return json.loads(ip("-json", "-statistics", "link", "show", "eth0"))[0]["stats64"]["tx"]["bytes"]
