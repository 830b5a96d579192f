import ast
import inspect
import io
import re

import numpy as np


def assert_same(actual, expected):
    assert (actual.sizes, actual.classes) == (expected.sizes, expected.classes)
    np.testing.assert_array_equal(actual.x, expected.x, strict=True)
    np.testing.assert_array_equal(actual.y, expected.y, strict=True)


def advised(error):
    """Each set of options that an error's message offers, such as `{"header": True}`."""
    offers = re.findall(r"`(\w+=[^`]+)`", str(error))
    calls = [ast.parse(f"f({offer})", mode="eval").body for offer in offers]
    return [{word.arg: ast.literal_eval(word.value) for word in call.keywords} for call in calls]


def unchecked(function):
    """A function as users have it, without the run-time type checks that pytest adds."""
    return inspect.unwrap(function)


def npy(array, **options):
    np.save(stream := io.BytesIO(), array, **options)
    return stream.getvalue()


def npz(save=np.savez, **arrays):
    save(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def idx(array):
    sizes = b"".join(size.to_bytes(4, "big") for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()
