import copy
import math
from types import SimpleNamespace

import pytest
import torch
from fixtures import assert_same_run, lively_model, series

from config import OptimizerConfig, UserError, get_config
from launch import addons
from launch.recipe import with_recipe
from training import Trainer, muon
from training.muon import POLAR_EXPRESS, STACK_ELEMENTS, MuonAdamW, orthogonalize, polar_express
from training.optimizer import OPTIMIZERS, build_muon, parameters_by_role
from training.schedule import lr_multiplier, weight_decay_multiplier


def resolve_optimizer(config, steps):
    return with_recipe(addons.prepare_settings(config), steps, epochs=0).optimizer


SETTINGS = resolve_optimizer(get_config("race"), 244)


@pytest.mark.parametrize("shape", [(16, 16), (16, 48), (48, 16)])
def test_the_iteration_matches_its_polynomial_on_the_singular_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(matrices).double(), left @ values.diag_embed() @ right, atol=1e-4, rtol=0)


def test_steps_follow_torchs_own_muon_and_adamw():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape) * 0.1) for shape in ((16, 16), (16, 16), (16, 48), (7,))]
    theirs = copy.deepcopy(ours)
    muon, adamw = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.5}, {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-10}
    optimizers = [
        MuonAdamW([{"params": ours[:3], **muon}, {"params": ours[3:], **adamw}]),
        torch.optim.Muon(theirs[:3], **muon),
        torch.optim.AdamW(theirs[3:], weight_decay=0, **adamw),
    ]
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[:3], theirs[:3], atol=1e-3, rtol=0)  # torch's iteration is in bf16
    torch.testing.assert_close(ours[3], theirs[3])


def polar_by_svd(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / (1.01 * values.norm())
    for a, b, c in POLAR_EXPRESS:
        values = a * values + b * values**3 + c * values**5
    return left @ values.diag() @ right


@pytest.mark.parametrize("shape", [(16, 16), (16, 24), (16, 64), (300, 16)])
def test_polar_express_matches_its_polynomial_and_ends_near_one(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    result = polar_express(matrix[None])[0]
    torch.testing.assert_close(result.double(), polar_by_svd(matrix), atol=1e-3, rtol=0)
    assert torch.linalg.svdvals(result).sub(1).abs().max() < 0.16


@pytest.mark.parametrize("shape, tolerance", [((16, 48), 0.04), ((48, 16), 0.04), ((300, 16), 1e-3), ((16, 300), 1e-3)])
def test_polar_express_in_bf16_is_close_and_keeps_fp32_for_a_thin_matrix(shape, tolerance):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    result = polar_express(matrix[None], torch.bfloat16)[0]
    torch.testing.assert_close(result.double(), polar_by_svd(matrix), atol=tolerance, rtol=0)
    assert result.is_contiguous()  # or on a GPU each matrix's update would launch a kernel of its own


def test_a_thin_matrix_of_low_rank_does_not_blow_up():
    torch.manual_seed(0)
    matrices = torch.randn(4, 4096, 1) @ torch.randn(4, 1, 128)
    assert torch.linalg.matrix_norm(polar_express(matrices), 2).sub(1).abs().max() < 0.16
    assert not polar_express(torch.zeros(1, 64, 8)).any()


def test_the_refined_update_follows_its_formulas():
    torch.manual_seed(0)
    matrix, head = (torch.nn.Parameter(torch.randn(shape)) for shape in ((24, 16), (80, 16)))
    muon = {"params": [matrix], "lr": 0.1, "momentum": 0.9, "weight_decay": 0.5, "refined": True}
    optimizer = MuonAdamW([muon, {"params": [head], "lr": 0.1, "betas": (0.6, 0.9), "eps": 0, "orthogonal": True}])
    expected_matrix, expected_head = matrix.detach().double(), head.detach().double()
    momentum = mean = square = 0
    for step in (1, 2, 3):
        matrix.grad, head.grad = torch.randn(24, 16), torch.randn(80, 16) * torch.rand(80, 1)
        momentum = 0.9 * momentum + matrix.grad
        polar = polar_by_svd(matrix.grad + 0.9 * momentum)
        update = polar / polar.norm(dim=1, keepdim=True) * polar.norm() / 24**0.5
        expected_matrix -= 0.1 * (update + 0.5 * expected_matrix * (update.sign() == expected_matrix.sign()))
        mean, square = 0.6 * mean + 0.4 * head.grad, 0.9 * square + 0.1 * head.grad.square().mean(1, keepdim=True)
        adam = mean / (1 - 0.6**step) / (square / (1 - 0.9**step)).sqrt()
        expected_head -= 0.1 * polar_by_svd(adam) * adam.norm() / 16**0.5
        optimizer.step()
    torch.testing.assert_close((matrix.double(), head.double()), (expected_matrix, expected_head), atol=2e-4, rtol=0)


def test_a_module_can_choose_the_role_of_its_parameters():
    model = lively_model(variant="speedrun", N=1)
    names = {parameter: name.removesuffix(".weight") for name, parameter in model.named_parameters()}
    roles = {role: {names[each] for each in group} for role, group in parameters_by_role(model).items()}
    assert roles["embedding"] == {"embedding", "value_embeddings"} and roles["rows"] == {"bigram_table"}
    assert (roles["head"], roles["other"]) == ({"head"}, {"blocks.0.attention.gate.linear", "pointer.sink"})
    assert {name for name in roles["matrix"] if not name.endswith("_proj")} == {"pointer.query", "pointer.key"}
    model.head.optimizer_role = "adam"
    with pytest.raises(UserError, match="Linear.optimizer_role is 'adam'"):
        parameters_by_role(model)


def test_a_role_does_not_depend_on_a_name():
    layers = {"embedding": torch.nn.Embedding(9, 4), "table": torch.nn.Embedding(9, 4)}
    layers |= {"head": torch.nn.Linear(4, 9, bias=False), "mixer": torch.nn.Linear(4, 9, bias=False)}
    roles = parameters_by_role(torch.nn.ModuleDict(layers))
    assert {role: len(group) for role, group in roles.items() if group} == {"other": 2, "matrix": 2}


@pytest.mark.parametrize("replicas", [1, 2, 8])
def test_muons_working_memory_does_not_grow_with_the_ranks(monkeypatch, replicas):
    monkeypatch.setitem(STACK_ELEMENTS, "cpu", 3 * 64)
    monkeypatch.setattr(muon, "dist", SimpleNamespace(get_rank=lambda: 0, broadcast=lambda *_, **__: None))
    matrices, stack, stacked = [torch.nn.Parameter(torch.ones(8, 8)) for _ in range(48)], torch.stack, []
    monkeypatch.setattr(torch, "stack", lambda tensors: stacked.append(len(tensors)) or stack(tensors))
    optimizer = MuonAdamW([{"params": matrices, "lr": 0.1, "momentum": 0.9, "refined": True}])
    optimizer.replicas = replicas
    sum(matrices).sum().backward()
    optimizer.step()
    assert max(stacked) == 3 and sum(matrix.mean() < 1 for matrix in matrices) == 48 // replicas


def test_the_overflow_flag_cancels_everything():
    model = lively_model()
    optimizer = build_muon(model, SETTINGS)
    model(torch.arange(9)[None]).square().mean().backward()
    optimizer.step()
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    model.blocks[0].attention.q_proj.weight.grad[0, 0] = math.inf
    model.embedding.weight.grad.fill_(math.nan)
    model.head.weight.grad[0, :2] = torch.tensor([math.inf, 1e30])
    optimizer.found_inf = torch.ones(())
    optimizer.step()
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_muon_gets_the_blocks_matrices_and_nothing_else(tied):
    model = lively_model(tie_embeddings=tied)
    groups = build_muon(model, SETTINGS).param_groups
    assert set(groups[0]["params"]) == {parameter for parameter in model.blocks.parameters() if parameter.ndim == 2}
    assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("constant", [1, 1, 1, 1]),
        ("step", [1, 1, 0.5, 0.25]),
        ("cosine", [1, 0.55, 0.2318, 0.1]),
        ("wsd", [1, 1, 0.55, 0.1]),
    ],
)
def test_schedules(kind, expected):
    shape = {"decay_share": 0.5, "final_share": 0.1, "drop_at": [0.6, 0.9], "drop_factor": 0.5}
    config = OptimizerConfig(schedule=kind, weight_decay_schedule=kind, warmup_steps=4, **shape)
    points = (0, 0.5, 0.75, 1)
    assert [lr_multiplier(9, point, config) for point in points] == pytest.approx(expected, abs=1e-4)
    assert [weight_decay_multiplier(point, config) for point in points] == pytest.approx(expected, abs=1e-4)
    assert [lr_multiplier(step, 0, config) for step in (1, 2, 4)] == [0.25, 0.5, 1]


def test_the_rule_for_the_learning_rates_gives_the_documented_values():
    def peaks(preset, steps, *overrides):
        settings = resolve_optimizer(get_config(preset, overrides), steps)
        multiples = (settings.embedding_multiple, settings.head_multiple, settings.norm_multiple)
        return [settings.lr, *(settings.lr * multiple for multiple in multiples if multiple), settings.warmup_steps]

    assert peaks("race", 244) == pytest.approx([0.05, 0.35, 0.008, 0.05, 2])
    assert peaks("openweb", 3815) == pytest.approx([0.025, 0.30, 0.0028, 0.013, 38], rel=0.03)
    assert peaks("race", 244, "training.init_from=a")[:4] == pytest.approx([0.0078, *[0.00125] * 3], rel=0.01)
    assert peaks("race", 400, "training.init_from=a")[0] == pytest.approx(peaks("race", 400)[0] / 5)
    assert peaks("race", 244 * 16, "optimizer.name=adamw") == pytest.approx([0.0015, 195])
    assert peaks("race", 244, "training.init_from=a", "lora={}", "model.d_model=64") == pytest.approx([0.003, 12])
    assert peaks("openweb", 244, "training.init_from=a", "lora={}") == [0.001, 12]


class Adaptive(torch.optim.Optimizer):
    """Keeps state in its group, as Prodigy does, and a list of tensors for each parameter, as Shampoo does."""

    def __init__(self, named_parameters):
        super().__init__([pair for pair in named_parameters if "norm" not in pair[0]], {"lr": 1.0, "count": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        group["total"] = group.get("total", 0) + group["params"][-1].grad.norm()
        for parameter in group["params"]:
            history = self.state[parameter].setdefault("history", [torch.zeros_like(parameter), torch.tensor([1])])
            history[0] += parameter.grad.sign()
            history[1] *= 2
            parameter.sub_(history[0] / history[1].log2() * group["lr"] / group["count"] / (1 + group["total"]))


def test_a_users_optimizer_sees_names_and_the_learning_rate_and_resumes_exactly(configure):
    straight, broken = (configure(name, optimizer__lr=0.01) for name in ("straight", "broken"))
    Trainer(straight, optimizer=Adaptive).fit()
    for stop_at in (3, 7, None):
        (trainer := Trainer(broken, optimizer=Adaptive, stop_at=stop_at)).fit()
    assert_same_run(straight, broken)
    (group,) = trainer.optimizer.param_groups
    assert group["param_names"][0] == "embedding.weight" and group["count"] == 12
    assert max(lr for _, lr in series(broken, "train/lr")) == 0.01


def test_a_parameter_that_an_entry_leaves_out_is_an_error(configure, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "sgd", lambda model, _: torch.optim.SGD(model.blocks.parameters()))
    with pytest.raises(UserError, match="no group for embedding.weight"):
        Trainer(configure(optimizer__name="sgd"))
