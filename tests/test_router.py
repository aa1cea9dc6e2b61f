import pytest

import backline
from backline import Router, merge_routers


def named(name, builder=backline.processor):
    async def handler(ctx):
        return ctx.job_name

    return builder(handler, name=name)


a, b, c = named("a"), named("b"), named("c")


def test_keys_name_processors_and_nesting_joins_them_with_dots():
    router = Router({"mail": Router({"send": a, "bulk": {"daily": b}}), "resize": c})
    assert list(router.processors.items()) == [("mail.send", a), ("mail.bulk.daily", b), ("resize", c)]


def test_listed_processors_keep_their_own_names():
    assert Router([a, Router({"x": [b, c]})]).processors == {"a": a, "x.b": b, "x.c": c}


def test_merging_makes_a_new_router():
    first, second = Router([a]), Router([b])
    assert first.merge("more", second).processors == {"a": a, "more.b": b}
    assert first.merge("", second).processors == merge_routers(first, second).processors == {"a": a, "b": b}
    assert (first.processors, second.processors) == ({"a": a}, {"b": b})


def test_a_router_cannot_be_changed():
    routes = {"a": a}
    router = Router(routes)
    routes["b"] = b
    with pytest.raises(TypeError):
        router.processors["c"] = c
    assert router.processors == {"a": a}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Router([a, named("a")]), "two processors are named 'a'"),
        (lambda: Router({"x.a": b, "x": [a]}), "two processors are named 'x.a'"),
        (lambda: Router({"one": a, "two": a}), "'a' appears twice, as 'one' and 'two'"),
        (lambda: Router([a]).merge("x", Router([a])), "appears twice"),
        (lambda: merge_routers(Router({"k": a}), Router({"k": b})), "two processors are named 'k'"),
        (lambda: Router([named]), "'named' is not a processor; decorate it"),
        (lambda: Router("send"), "'send' is not a processor"),
        (lambda: Router({1: a}), "key=1"),
        (lambda: Router({"": a}), "key=''"),
    ],
)
def test_a_bad_table_is_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
