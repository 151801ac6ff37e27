"""A stand-in for Ray that runs each call at once, in this process, on copies of its arguments. It starts in no time."""

import itertools
import types

import ray
from ray import cloudpickle


class Reference:
    def __init__(self, value=None, error=None):
        self.pickled, self.error = cloudpickle.dumps(value), error

    def get(self):
        if self.error:
            raise ray.exceptions.RayTaskError("call", "", self.error) from self.error
        return cloudpickle.loads(self.pickled)


class Remote:
    def __init__(self, function, num_returns=1, **_):
        self.function, self.returns = function, num_returns

    def options(self, **settings):
        return Remote(self.function, **settings)

    def remote(self, *args):
        try:
            result = self.function(*((each if isinstance(each, Reference) else Reference(each)).get() for each in args))
            references = [Reference(each) for each in (result if self.returns > 1 else [result])]
        except Exception as error:
            references = [Reference(error=error)] * self.returns
        return references if self.returns > 1 else references[0]


class Actor:
    def __init__(self, kind):
        self.kind, self.instance = kind, kind()
        self.perform = Remote(self._perform)

    def _perform(self, calls, *args):
        """One call at a time, so that a test can lose the actor between any two."""
        remaining = iter(args)
        return [self.on_call(method, *itertools.islice(remaining, count)) for method, count in calls][-1]

    def on_call(self, method, *args):
        return self.instance.perform([(method, len(args))], *args)

    def restart(self):
        """It forgets what it has not committed, as if it had been killed."""
        self.instance.shard.close(None)
        self.instance = self.kind()


def _remote(**settings):
    def decorated(target):
        is_class = isinstance(target, type)
        return types.SimpleNamespace(remote=lambda: Actor(target)) if is_class else Remote(target, **settings)

    return decorated


def install(monkeypatch):
    stand_ins = {
        "is_initialized": lambda: True,
        "cluster_resources": lambda: {"CPU": 1},
        "put": Reference,
        "get": lambda references: [each.get() for each in references],
        "remote": _remote,
        "kill": Actor.restart,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(ray, name, stand_in)
