"""States go between Windows and other systems, though C's long is narrower here."""

import io
import pickle

import numpy as np
import pytest
from helpers import assert_same

from gym3lite._snapshots.pickling import Unpickler, reduce_array


class AsInFirstRelease:
    def __init__(self, array, letter):
        self.arguments = array.shape, letter, bytearray(array.tobytes())

    def __reduce__(self):
        return np.ndarray, self.arguments


@pytest.mark.parametrize(("dtype", "letter"), [("i8", "l"), ("u8", "L"), ("i4", "l"), ("f4", "f")])
@pytest.mark.windows
def test_an_older_state_has_the_integers_of_the_system_that_saved_it(dtype, letter):
    array = np.arange(6, dtype=dtype).reshape(2, 3)
    by_numpy = np.array([None, "l"])
    pickled = pickle.dumps([AsInFirstRelease(array, letter), by_numpy], 5)
    assert_same(Unpickler(io.BytesIO(pickled), {}).load(), [array, by_numpy])


def test_a_new_one_names_the_width():
    assert reduce_array(np.zeros(1, "l"))[1][1] == "<i4"
