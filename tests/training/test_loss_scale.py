import torch
from hypothesis import given
from hypothesis import strategies as st

from lmstream.training.loop.optimizer import LossScale


@given(st.lists(st.booleans(), max_size=30))
def test_the_scale_and_its_stored_state_are_those_of_torchs_grad_scaler(overflows):
    ours, theirs = LossScale(growth_interval=3), torch.amp.GradScaler("cpu", growth_interval=3)
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for overflowed in overflows:
        optimizer.zero_grad()
        theirs.scale(weight * (torch.inf if overflowed else 1)).backward()
        theirs.step(optimizer)
        theirs.update()
        ours = LossScale(**ours.state_dict())
        ours.update(overflowed)
        assert ours.state_dict() == theirs.state_dict()
