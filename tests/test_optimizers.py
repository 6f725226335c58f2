"""Optax optimizers of every kind, against loops written as their own documentation shows."""

import functools
import inspect
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optax import contrib
from scipy import stats
from support import N, data

import jaxglm as jg
from jaxglm.fitting import epochs
from jaxglm.solvers.optimizers import NAMES, program_text
from jaxglm.solvers.shuffle import shuffled

X = stats.zscore(data()[0])
Y = 3 * data()[1]  # so that the intercept is far from zero
LABELS = data("multinomial")[1]
HELD_OUT = (data(seed=1)[0], 3 * data(seed=1)[1])
SLOPES = {"intercept": False, "slopes": True}
# At the default start the intercept's gradient is rounding error, whose sign some steps take.
START = np.array([1.2, 0.1, -0.1, 0.05, 0.0])
STEPS = 11  # it ends in the middle of every cycle here
BATCH = 100


def poisson_loss(params, x, y):
    mean = jnp.exp(params["intercept"] + x @ params["slopes"])
    return jax.scipy.special.kl_div(y, mean).mean()


def multinomial_loss(params, x, y):
    logits = params["intercept"] + x @ params["slopes"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y.astype(int)).mean()


def as_it_is(state, params):
    return params


def slow_weights(state, params):
    return params.slow


def outer_weights(state, params):
    return state.cache if state.steps_since_sync else params


def no_more(loss, params):
    return {}


def with_value(loss, params):
    return {"value": loss(params)}


def with_search(loss, params):
    return {"value": loss(params), "grad": jax.grad(loss)(params), "value_fn": loss}


class Usage(NamedTuple):
    """An optimizer, and what its documentation tells a loop to do with it."""

    optimizer: optax.GradientTransformation
    result: Callable = as_it_is
    more: Callable = no_more  # the further arguments of `update`
    paired: bool = False  # it takes fast and slow parameters


def by_hand(usage, batches, loss=poisson_loss, start=START):
    """The evaluation point at the start and after each step."""
    optimizer = usage.optimizer
    params = {"intercept": jnp.asarray(start[0]), "slopes": jnp.asarray(start[1:])}
    state = optimizer.init(params)
    if usage.paired:
        params = optax.LookaheadParams.init_synced(params)

    @jax.jit
    def step(params, state, x, y):
        def on_batch(params):
            return loss(params, x, y)

        fast = params.fast if usage.paired else params
        more = usage.more(on_batch, fast)
        updates, state = optimizer.update(jax.grad(on_batch)(fast), state, params, **more)
        return optax.apply_updates(params, updates), state

    points = [usage.result(state, params)]
    for x, y in batches:
        params, state = step(params, state, x, y)
        points.append(usage.result(state, params))
    return points


def minibatches(count, y=Y):
    for epoch in range(count):
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), epoch), 0)
        order = np.asarray(shuffled(jnp.arange(N), jnp.array(N), key))
        for rows in order.reshape(-1, BATCH):
            yield X[rows], y[rows]


def as_coef(params):
    return np.append(params["intercept"], params["slopes"])


def expected_coef(usage, steps=STEPS):
    with jax.enable_x64(True):
        return as_coef(by_hand(usage, [(X, Y)] * steps)[-1])


def train(solver, **settings):
    return jg.fit(X, Y, "poisson", solver=solver, **{"epochs": STEPS, "start": START} | settings)


def schedule_free(wrap=lambda inner: inner, find=lambda state: state):
    def result(state, params):
        return contrib.schedule_free_eval_params(find(state), params)

    return Usage(wrap(contrib.schedule_free_sgd(0.1)), result)


def lookahead(inner):
    return Usage(optax.lookahead(inner, 3, 0.5), slow_weights, paired=True)


def sam(inner):
    ascent = optax.chain(contrib.normalize(), optax.sgd(0.05))
    return Usage(contrib.sam(inner, ascent), outer_weights)


def opaque_sam(inner):
    def with_gradient(loss, params):
        return {"grad_fn": lambda params, _: jax.grad(loss)(params)}

    return Usage(contrib.sam(inner, optax.sgd(0.01), opaque_mode=True), more=with_gradient)


def sophia():
    optimizer = contrib.sophia(0.02, gamma=30.0, weight_decay=0.0, update_interval=2, b2=0.5)
    return Usage(optimizer, more=lambda loss, params: {"obj_fn": loss})


def schedule_free_slopes():
    parts = {"intercept": optax.adam(0.02), "slopes": contrib.schedule_free_sgd(0.1)}

    def result(state, params):
        state = state.inner_states["slopes"].inner_state
        alone = state._replace(z=state.z["slopes"])
        return params | {"slopes": contrib.schedule_free_eval_params(alone, params["slopes"])}

    return Usage(optax.partition(parts, {name: name for name in parts}), result)


def clipped(inner):
    return optax.chain(optax.clip_by_global_norm(0.5), inner)


ADAM = optax.adam(0.05)
ELSEWHERE = {
    "schedule_free": schedule_free(),
    "lookahead": lookahead(ADAM),
    "sam": sam(optax.sgd(0.05)),
}
WRAPPED = {
    "schedule_free in a chain": schedule_free(clipped, lambda state: state[1]),
    "schedule_free in MultiSteps": schedule_free(
        lambda inner: optax.MultiSteps(inner, 2), lambda state: state.inner_opt_state
    ),
    "schedule_free on the slopes": schedule_free_slopes(),
    "lookahead in a chain": lookahead(ADAM)._replace(
        optimizer=optax.chain(optax.trace(0.5), lookahead(ADAM).optimizer)
    ),
    "lookahead in MultiSteps": lookahead(ADAM)._replace(
        optimizer=optax.MultiSteps(lookahead(ADAM).optimizer, 2)
    ),
    "opaque sam": opaque_sam(optax.sgd(0.05)),
    "sophia": sophia(),
    "noisy_sgd": Usage(optax.noisy_sgd(0.05, key=jax.random.key(3))),
    "inject_hyperparams": Usage(
        optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0.01, 8))
    ),
    "apply_if_finite": Usage(optax.apply_if_finite(optax.adam(lambda step: 0.1 / (1 + step)), 3)),
    "reduce_on_plateau": Usage(
        optax.chain(optax.adam(0.3), contrib.reduce_on_plateau(0.5, 1)), more=with_value
    ),
}


def assert_same_steps(solver, usage):
    assert_allclose(train(solver).coef, expected_coef(usage), atol=1e-8)


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_optimizer_takes_the_steps_of_a_loop_by_hand(name):
    usage = WRAPPED[name]
    assert_same_steps(usage.optimizer, usage)


def test_a_flattened_schedule_free_optimizer_gives_its_evaluation_point():
    assert_same_steps(optax.flatten(schedule_free().optimizer), schedule_free())


@pytest.mark.parametrize("name", ELSEWHERE)
def test_history_validation_and_the_best_epoch_are_at_the_evaluation_point(name):
    usage = ELSEWHERE[name]
    fit = train(usage.optimizer, validation=HELD_OUT)
    with jax.enable_x64(True):
        points = by_hand(usage, [(X, Y)] * STEPS)
        objective = [float(poisson_loss(point, X, Y)) for point in points[:-1]]
        scores = [2 * float(poisson_loss(point, *HELD_OUT)) for point in points[1:]]
    assert_allclose(fit.history["objective"], objective)
    assert_allclose(fit.history["validation"], scores)
    assert_allclose(fit.coef, as_coef(points[1 + np.argmin(scores)]), atol=1e-8)


def test_minibatch_history_is_at_the_evaluation_point():
    usage = schedule_free()
    fit = train(usage.optimizer, batch_size=BATCH, epochs=3)
    with jax.enable_x64(True):
        batches = list(minibatches(3))
        points = by_hand(usage, batches)
        losses = [poisson_loss(at, *batch) for at, batch in zip(points, batches, strict=False)]
    assert_allclose(fit.history["objective"], np.reshape(losses, (3, -1)).mean(axis=1))
    assert_allclose(fit.coef, as_coef(points[-1]), atol=1e-8)


def test_patience_does_not_run_out_while_an_optimizer_accumulates():
    fit = train(optax.MultiSteps(optax.sgd(0.05), 4), validation=(X, Y), patience=2, epochs=20)
    assert fit.status == "finished"
    assert_allclose(fit.coef, expected_coef(Usage(optax.sgd(0.05)), steps=5), atol=1e-6)


def adamw(mask, rate=0.05):
    return optax.adamw(rate, weight_decay=0.5, mask=mask)


def coupled(mask, inner):
    return optax.chain(optax.add_decayed_weights(0.5, mask), inner)


def late(value, step=9):
    return lambda count: jnp.where(count < step, 0.0, value)


def schedule_free_adamw(mask):
    optimizer = contrib.schedule_free(optax.adamw(0.05, 0.0, weight_decay=0.5, mask=mask), 0.05)
    return Usage(optimizer, contrib.schedule_free_eval_params)


# Each is built from the mask of its weight decay.
DECAYING = {
    "MultiSteps": lambda mask: Usage(optax.MultiSteps(adamw(mask), 3)),
    "lookahead": lambda mask: lookahead(adamw(mask)),
    "schedule_free": schedule_free_adamw,
    "sam": lambda mask: sam(adamw(mask)),
    "late rate": lambda mask: Usage(coupled(mask, optax.adam(late(0.05)))),
    "late decay": lambda mask: Usage(
        optax.chain(
            optax.conditionally_transform(coupled(mask, optax.identity()), lambda step: step > 8),
            optax.sgd(0.05),
        )
    ),
    "noise": lambda mask: Usage(coupled(mask, optax.noisy_sgd(0.05, key=jax.random.key(0)))),
    "cocob": lambda mask: Usage(contrib.cocob(weight_decay=0.5, mask=mask)),
    "adafactor": lambda mask: Usage(
        optax.adafactor(0.05, weight_decay_rate=0.1, weight_decay_mask=mask)
    ),
}


@pytest.mark.parametrize("name", DECAYING)
def test_weight_decay_spares_the_intercept_as_a_mask_would(name):
    assert_same_steps(DECAYING[name](None).optimizer, DECAYING[name](SLOPES))


def test_momo_has_no_mask_and_still_spares_the_intercept():
    fit = train(contrib.momo(0.1, beta=0.5, weight_decay=0.5), epochs=200)
    ridge = jg.fit(X, Y, "poisson", alpha=0.5 / (1 + 0.1 * 0.5))  # where its step is zero
    assert_allclose(fit.coef, ridge.coef, atol=1e-6)


def test_sparing_the_intercept_keeps_momos_model_of_the_loss():
    build = functools.partial(contrib.momo, 1.0, lower_bound=1.0)
    assert_same_steps(build(weight_decay=1e-10), Usage(build(), more=with_value))


def test_each_run_of_a_sweep_over_decay_is_treated_as_it_is_alone():
    grid = {"learning_rate": [0.05], "weight_decay": [0.0, 0.5]}
    sweep = jg.sweep(X, Y, "poisson", solver=optax.lamb, grid=grid, epochs=STEPS, start=START)
    assert_allclose(sweep.coef[0], expected_coef(Usage(optax.lamb(0.05))), atol=1e-8)
    assert_allclose(sweep.coef[1], train(optax.lamb(0.05, weight_decay=0.5)).coef, atol=1e-8)


def test_a_sweep_over_rates_runs_a_wrapped_optimizer_side_by_side():
    def build(learning_rate):
        return lookahead(optax.noisy_sgd(learning_rate, key=jax.random.key(0))).optimizer

    rates = [0.01, 0.05]
    settings = {"epochs": STEPS, "start": START}
    sweep = jg.sweep(X, Y, "poisson", solver=build, grid={"learning_rate": rates}, **settings)
    for coef, rate in zip(sweep.coef, rates, strict=True):
        usage = lookahead(ADAM)._replace(optimizer=build(rate))
        assert_allclose(coef, expected_coef(usage), atol=1e-8)


@pytest.mark.parametrize("name", ["lookahead", "sam"])
def test_a_wrapper_solves_the_stated_lasso_within_bounds(name):
    inner = optax.sgd(0.1)
    wrapped = {"lookahead": lookahead(inner).optimizer, "sam": contrib.sam(inner, optax.sgd(1e-9))}
    model = {"alpha": 0.2, "l1_ratio": 1, "bounds": (-0.35, None)}
    exact = jg.fit(X, Y, "poisson", **model).coef
    assert 0 in exact and -0.35 in exact
    fit = train(wrapped[name], epochs=None, **model)
    assert fit.converged
    assert_allclose(fit.coef, exact, atol=1e-6)


@pytest.mark.parametrize(
    ("solver", "settings", "message"),
    [
        (contrib.dpsgd(0.1, 1.0, 1.0, 0), {}, "dpsgd .* each row's own gradient"),
        (contrib.dpsgd, {}, "dpsgd needs l2_norm_clip"),
        (optax.MultiSteps, {}, "MultiSteps needs opt"),
        (optax.lookahead(optax.polyak_sgd(), 2, 0.5), {}, "LookaheadState.* 'value'"),
        (optax.inject_hyperparams(optax.lbfgs)(), {}, "inject_hyperparams cannot take"),
        (optax.adamw(0.1, mask={"w": True}), {}, "cannot take a compiled step"),
        (schedule_free(clipped).optimizer, {"bounds": (0, None)}, "ScheduleFreeState.* bounds"),
        (contrib.dadapt_adamw, {"bounds": (0, None)}, "dadapt_adamw knows nothing"),
        (contrib.muon, {"alpha": 0.1, "l1_ratio": 1}, "muon knows nothing of an L1"),
        (clipped(optax.lbfgs()), {"batch_size": BATCH}, "LBFGSState.* full batch"),
        (coupled(None, optax.lbfgs()), {}, "LBFGSState.* decays weights"),
        (coupled(None, optax.adafactor(0.05)), {}, "FactoredState.* mask="),
        (optax.chain(adamw(None), optax.keep_params_nonnegative()), {}, "AdamState.* mask="),
    ],
)
def test_what_cannot_train_is_refused_by_name_beforehand(solver, settings, message, monkeypatch):
    monkeypatch.delattr(epochs, "_init")
    with pytest.raises(ValueError, match=message):
        train(solver, **settings)


def test_an_optimizer_is_not_known_by_the_name_of_its_state():
    class NoLinesearchNorScheduleFreeLBFGS(NamedTuple):
        count: int

    def update(gradient, state, params):
        count = state.count + 0.5  # the state starts as an integer
        return optax.tree.scale(-0.1 / count, gradient), state._replace(count=count)

    solver = optax.GradientTransformation(lambda _: NoLinesearchNorScheduleFreeLBFGS(1), update)
    settings = {"batch_size": BATCH, "bounds": (0, None), "epochs": 2}
    same = optax.sgd(lambda step: 0.1 / (1.5 + np.float64(0.5) * step))
    assert_allclose(train(solver, **settings).coef, train(same, **settings).coef, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("nadam", optax.cosine_decay_schedule(0.05, STEPS)),
        ("adadelta", optax.cosine_decay_schedule(1.0, STEPS)),
        ("rprop", 0.05),
    ],
)
def test_a_named_optimizer_has_a_default_rate(name, rate):
    assert_same_steps(name, Usage(getattr(optax, name)(rate)))


def test_an_interrupted_run_resumes_with_its_typed_key(tmp_path, monkeypatch):
    solver = optax.lookahead(optax.noisy_sgd(0.05, key=jax.random.key(1)), 2, 0.5)
    advance = epochs._Runs._advance
    begun = []

    def interrupt_once(runs, task, setup, state, first, stop):
        begun.append(first)
        if len(begun) == 2:
            raise KeyboardInterrupt
        return advance(runs, task, setup, state, first, stop)

    whole = train(solver, batch_size=BATCH)
    monkeypatch.setattr(epochs._Runs, "_advance", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train(solver, batch_size=BATCH, checkpoint=tmp_path)
    assert_array_equal(train(solver, batch_size=BATCH, checkpoint=tmp_path).coef, whole.coef)
    assert begun[:3] == [0, 1, 1]
    other = optax.lookahead(optax.noisy_sgd(0.05, key=jax.random.key(2)), 2, 0.5)
    with pytest.raises(ValueError, match="different solver"):
        train(other, batch_size=BATCH, checkpoint=tmp_path)


def rates_in_a_jitted_table(rate):
    table = np.full(STEPS, rate)
    return optax.sgd(jax.jit(lambda step: jnp.asarray(table)[step]))


def rate_by_width(rate):
    def scale(gradient, _):
        return optax.tree.scale(-rate if len(gradient["slopes"]) > 3 else -0.01, gradient)

    return optax.stateless(scale)


@pytest.mark.parametrize("build", [rates_in_a_jitted_table, rate_by_width])
def test_optimizers_that_differ_share_no_program(build):
    for rate in (0.02, 0.1):
        assert_same_steps(build(rate), Usage(optax.sgd(rate)))


def test_optimizers_that_differ_by_shape_share_no_checkpoint(tmp_path):
    train(rate_by_width(0.02), checkpoint=tmp_path)
    try:
        coef = train(rate_by_width(0.1), checkpoint=tmp_path).coef
    except ValueError as error:
        assert "different solver" in str(error)
    else:
        assert_allclose(coef, expected_coef(Usage(optax.sgd(0.1))))


def test_an_optimizer_may_hold_a_rate_for_each_slope():
    rates = {"intercept": 0.1, "slopes": np.array([0.1, 0.0, 0.05, 0.02])}
    solver = optax.stateless(lambda gradient, _: jax.tree.map(lambda g, r: -r * g, gradient, rates))
    assert_same_steps(solver, Usage(solver))


def test_each_optimizer_calls_its_own_callback():
    def logging_to(log):
        def note(gradient, _):
            jax.debug.callback(log.append, gradient["intercept"])
            return gradient

        return optax.chain(optax.stateless(note), optax.sgd(0.05))

    logs = ([], [])
    for log in logs:
        train(logging_to(log))
    assert [len(log) for log in logs] == [STEPS, STEPS]


def in_a_branch(table):
    scale = jax.jit(lambda x: x * table)
    return lambda x: jax.lax.cond(x > 0, scale, lambda x: jnp.full(len(table), x), x)


def from_a_key(table):
    key = jax.random.key(int(table.sum()))
    return lambda x: x * jax.random.normal(key)


@pytest.mark.parametrize("build", [in_a_branch, from_a_key])
def test_a_program_is_known_by_its_constants_at_any_depth(build):
    table = np.arange(2000.0)
    changed = table + (table == 1000)
    assert program_text(build(table), 1.0) == program_text(build(table.copy()), 1.0)
    assert program_text(build(table), 1.0) != program_text(build(changed), 1.0)


def test_programs_that_call_back_to_python_are_never_the_same():
    def calling(factor):
        return lambda x: jax.pure_callback(lambda x: factor * x, jax.typeof(x), x)

    assert program_text(calling(1), 1.0) != program_text(calling(2), 1.0)


def test_optax_is_imported_only_for_an_optax_solver():
    code = """if True:
        import sys, jaxglm as jg
        jg.fit([[0.0], [1.0], [3.0]], [1.0, 2.0, 2.0])
        assert "optax" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def builders():
    """Each optimizer of optax and optax.contrib that needs no other optimizer, by name."""
    found = {}
    for name, member in (vars(optax) | vars(contrib)).items():
        if (
            callable(member)
            and not isinstance(member, type)
            and not name.startswith(("_", "scale_by"))
        ):
            try:
                taken = inspect.signature(member).parameters
            except ValueError:
                continue
            if taken.keys() & {"learning_rate", "max_learning_rate"}:
                found[name] = member
    del found["schedule_free"], found["dpsgd"]
    return found


def plain_usage(name, builder):
    """An optimizer as `fit` is given it, and the loop that it should equal."""
    taken = inspect.signature(builder).parameters
    settings = {"learning_rate": 0.03} if "learning_rate" in taken else {}
    if "key" in taken:
        settings["key"] = jax.random.key(0)
    masks = dict.fromkeys(taken.keys() & {"mask", "weight_decay_mask"}, SLOPES)
    if name in ("muon", "galore"):  # they mask parts of the tree, and decay nothing by default
        masks = {}
    usage = Usage(builder(**settings, **masks), more=with_search)
    if name == "fromage":  # its shrinking is a weight decay without a mask
        shrink = (1 + 0.03**2) ** -0.5
        decay = optax.add_decayed_weights(shrink - 1, SLOPES)
        steps = (optax.scale_by_trust_ratio(1e-6), optax.scale(-0.03 * shrink), decay)
        usage = Usage(optax.chain(*steps))
    elif name == "sm3":  # it cannot take a scalar
        usage = Usage(with_vectors(usage.optimizer))
    elif name == "sophia":
        usage = usage._replace(more=lambda loss, params: {"obj_fn": loss})
    elif name.startswith("schedule_free"):
        usage = usage._replace(result=contrib.schedule_free_eval_params)
    optimizer = optax.with_extra_args_support(usage.optimizer)
    return builder(**settings), usage._replace(optimizer=optimizer)


def with_vectors(inner):
    def update(gradient, state, params):
        updates, state = inner.update(jax.tree.map(jnp.atleast_1d, gradient), state)
        return jax.tree.map(lambda step, like: step.reshape(like.shape), updates, gradient), state

    return optax.GradientTransformation(
        lambda params: inner.init(jax.tree.map(jnp.atleast_1d, params)), update
    )


WRAPPERS = (
    ELSEWHERE
    | WRAPPED
    | {
        "MultiSteps": Usage(optax.MultiSteps(ADAM, 2)),
        "mechanize": Usage(contrib.mechanize(ADAM, s_init=0.01)),
        "split_real_and_imaginary": Usage(contrib.split_real_and_imaginary(ADAM)),
        "flatten": Usage(optax.flatten(ADAM)),
        "apply_every": Usage(optax.chain(ADAM, optax.apply_every(3))),
        "conditionally_mask": Usage(optax.conditionally_mask(ADAM, lambda step: step % 2 == 0)),
        "selective_transform": Usage(optax.selective_transform(ADAM, freeze_mask=SLOPES)),
        "backtracking": Usage(
            optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)),
            more=with_search,
        ),
    }
)
SEARCHING = ("lbfgs", "backtracking")


@pytest.fixture(params=[*builders(), *WRAPPERS])
def every(request):
    """Each optimizer's name, itself, and its usage."""
    name = request.param
    if name in WRAPPERS:
        yield name, WRAPPERS[name].optimizer, WRAPPERS[name]
    else:
        yield name, *plain_usage(name, builders()[name])
    jax.clear_caches()


def test_the_sweep_over_optimizers_finds_every_name():
    assert {*NAMES, "lbfgs", "sophia", "schedule_free_adamw"} <= builders().keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::jaxglm.ConvergenceWarning")
def test_every_optimizer_takes_the_steps_of_a_loop_by_hand(every):
    name, solver, usage = every
    with jax.enable_x64(True):
        expected = as_coef(by_hand(usage, [(X, Y)] * 5)[-1])
    assert_allclose(train(solver, epochs=5).coef, expected, atol=1e-8)

    single = train(solver, epochs=5, dtype="float32").coef
    if name != "noisy_sgd":  # each dtype has its own random numbers
        assert_allclose(single, expected, atol=2e-4)
    assert np.isfinite(single).all() and (single != START).any()

    start = np.outer(START, [1.0, -0.5, 0.2]) + np.eye(5, 3) / 10
    size = None if name in SEARCHING else BATCH
    batches = minibatches(2, LABELS) if size else [(X, LABELS)] * 2
    with jax.enable_x64(True):
        params = by_hand(usage, batches, multinomial_loss, start)[-1]
    expected = np.vstack([params["intercept"], params["slopes"]])
    fit = jg.fit(X, LABELS, "multinomial", solver=solver, batch_size=size, epochs=2, start=start)
    assert_allclose(fit.coef, expected - expected[:, :1], atol=1e-8)


UNCONSTRAINED = (
    "lbfgs",
    "dadapt_adamw",
    "muon",
    "galore",
    "schedule_free_sgd",
    "schedule_free_adamw",
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::jaxglm.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:Specifying a key")
@pytest.mark.parametrize("name", builders())
def test_every_optimizer_sweeps_a_bounded_lasso_or_is_refused(name, tmp_path):
    builder = builders()[name]
    key = "max_learning_rate" if name == "polyak_sgd" else "learning_rate"
    model = {"alpha": 0.2, "l1_ratio": 1, "bounds": (-0.1, None), "epochs": 3, "start": START}
    if name in UNCONSTRAINED:
        with pytest.raises(ValueError, match=f"{name} knows nothing of an L1 penalty"):
            train(builder, **model)
        return
    model["batch_size"] = BATCH
    grid = {key: [0.01, 0.03]}
    sweep = jg.sweep(X, Y, "poisson", solver=builder, grid=grid, checkpoint=tmp_path, **model)
    assert_allclose(sweep.coef[1], train(builder(**{key: 0.03}), **model).coef, atol=1e-7)
    assert (sweep.coef[:, 1:] >= -0.1 - 1e-12).all() and (sweep.coef[0] != sweep.coef[1]).any()
    jax.clear_caches()
