import copy

import pytest

from tests.integrations.pytorch.modules import Net, images, nn, torch

CHANGES = {
    "in place": lambda model: model.head.weight.mul_(2),
    "through data": lambda model: model.head.weight.data.mul_(2),
    "through NumPy": lambda model: model.head.weight.detach().numpy().fill(1),
    "data assigned": lambda model: setattr(model.head.weight, "data", torch.ones(4, 8)),
    "data transposed": lambda model: setattr(model.first.weight, "data", model.first.weight.data.mT),
    "data cut": lambda model: setattr(model.head.weight, "data", model.head.weight.data[:2]),
    "loaded": lambda model: model.load_state_dict(Net(seed=1).state_dict()),
    "converted": lambda model: model.double(),
    "statistics updated": lambda model: model.train()(images(2)),
}


def tensors(model):
    return [*model.parameters(), model.norm.running_mean]


def watch(model):
    from tensorgraft.integrations.pytorch.weights import WeightGuard

    return WeightGuard(tensors(model), range(len(tensors(model))))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_even_if_another_watch_looks_first(change):
    model = Net()
    first = watch(model)
    assert first.unchanged(tensors(model))
    CHANGES[change](model)
    assert watch(model).unchanged(tensors(model))
    assert not first.unchanged(tensors(model))


def test_access_that_leaves_the_values_is_no_change_and_moves_no_memory():
    model = Net()
    address = model.head.weight.data_ptr()
    watching = watch(model)
    model.load_state_dict(copy.deepcopy(model).state_dict())
    assert watching.unchanged(tensors(model))
    assert model.head.weight.data_ptr() == address


def test_changes_are_seen_in_inference_tensors_and_in_borrowed_memory():
    with torch.inference_mode():
        model = Net()
        watching = watch(model)
        model.head.weight.mul_(2)
        assert not watching.unchanged(tensors(model))
    model = Net()
    model.head.weight = nn.Parameter(torch.from_numpy(model.head.weight.detach().numpy().copy()))
    watching = watch(model)
    assert watching.unchanged(tensors(model))
    model.head.weight.mul_(2)
    assert not watching.unchanged(tensors(model))


def test_a_weight_that_moves_within_a_flat_buffer_is_seen():
    model, flat = Net(), torch.arange(64.0)
    model.head.weight.data = flat[:32].view(4, 8)
    watching = watch(model)
    assert watching.unchanged(tensors(model))
    model.head.weight.data = flat[32:].view(4, 8)
    assert not watching.unchanged(tensors(model))


def test_a_module_added_to_an_empty_container_is_seen():
    from tensorgraft.integrations.pytorch.modules.structure import StructureGuard

    model = Net(nn.Sequential(nn.Sequential()))
    structure = StructureGuard(model)
    model.middle[0].append(nn.Tanh())
    assert not structure.unchanged()


def mapped(model, folder):
    torch.save(model.state_dict(), folder / "weights.pt")
    model.load_state_dict(torch.load(folder / "weights.pt", mmap=True), assign=True)


def borrowed(model, _):
    array = model.head.weight.detach().numpy().copy()
    model.head.weight = nn.Parameter(torch.from_numpy(array))
    return array


MEMORIES = {
    "a mapped file": mapped,
    "shared": lambda model, _: model.share_memory() and None,
    "NumPy's": borrowed,
    "lent to NumPy": lambda model, _: model.head.weight.detach().numpy(),
    "no longer lent": lambda model, _: model.head.weight.detach().numpy().any() and None,
}


@pytest.mark.parametrize("private_names", [True, False])
@pytest.mark.parametrize("memory", MEMORIES)
def test_a_write_is_seen_whatever_memory_holds_the_weight(memory, private_names, tmp_path, monkeypatch):
    from tensorgraft.integrations.pytorch import internals, weights

    for name in () if private_names else ("is_copy_on_write", "lazy_clone", "TensorGuards"):
        monkeypatch.setattr(internals, name, None)
    model = Net()
    array = MEMORIES[memory](model, tmp_path)
    weights.own_memory(tensors(model))
    watching = watch(model)
    torch.testing.assert_close(model.state_dict(), Net().state_dict())
    assert model.head.weight.is_shared() == (memory == "shared")
    assert watching.unchanged(tensors(model)) and watching.unchanged(tensors(model))
    if private_names and memory in ("a mapped file", "no longer lent"):
        assert model.head.weight.untyped_storage().resizable()  # so no call compares values

    (model.head.weight.data if array is None else array)[0, 0] = 7
    assert model.head.weight[0, 0] == 7
    assert not watching.unchanged(tensors(model))


def test_a_write_through_a_numpy_view_is_seen_calls_after_it_was_taken():
    model = Net()
    watching = watch(model)
    array = model.head.weight.detach().numpy()
    assert watching.unchanged(tensors(model)) and watching.unchanged(tensors(model))
    array[0, 0] = 7
    assert not watching.unchanged(tensors(model))


def test_a_state_dict_stays_tied_to_mapped_weights(tmp_path):
    from tensorgraft.integrations.pytorch.weights import own_memory

    mapped(model := Net(), tmp_path)
    state = model.state_dict()
    own_memory(tensors(model))
    watching = watch(model)
    state["head.weight"].data.zero_()
    assert not model.head.weight.any()
    assert not watching.unchanged(tensors(model))


def test_a_lazily_negated_weight_is_watched():
    model, values = Net(), torch.full((4, 8), 1j)
    model.head.weight = nn.Parameter(values.conj().imag)
    watching = watch(model)
    assert watching.unchanged(tensors(model))
    values.mul_(2)
    assert not watching.unchanged(tensors(model))


@pytest.mark.parametrize("private_names", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.head, "scale", 2),
        lambda model: setattr(model.first, "stride", (2, 2)),
        lambda model: model.head.register_forward_hook(print),
        lambda model: model.head.table.update(a=2),
        lambda model: model.head.flags.append(True),
    ],
)
def test_a_changed_attribute_is_seen_after_calls_that_saw_none(change, private_names, monkeypatch):
    from tensorgraft.integrations.pytorch import internals
    from tensorgraft.integrations.pytorch.modules.structure import AttributeGuard

    if not private_names:
        monkeypatch.setattr(internals, "dict_version", None)
    model = Net()
    model.head.table, model.head.flags = {"a": 1}, [False]
    guard = AttributeGuard(model)
    assert guard.unchanged() and guard.unchanged()
    model.train().eval()
    assert guard.unchanged()
    change(model)
    assert not guard.unchanged() and not guard.unchanged()
