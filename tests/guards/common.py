from tests.support.silent_faults import Net


def scaled(read, **attributes):
    return Net(lambda self, x: x * self.read(self), read=read, **attributes)


class Settings:
    gain = 2


def named(prefix, scope):
    return {name.removeprefix(prefix): value for name, value in scope.items() if name.startswith(prefix)}
