"""A subclass may declare an optional setting as any kind of field, or leave it out."""

import lopt


class Bare(lopt.AbstractTask):
    def init(self, key): ...

    def loss(self, model, batch, key): ...


def test_a_field_with_no_default_may_precede_another():
    class Penalised(Bare):
        l2: float
        size: int

    assert (Bare().l2, Penalised(0.5, 3).l2, Penalised(0.5, 3).size) == (None, 0.5, 3)
