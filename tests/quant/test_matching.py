import numpy as np

from edgewise_quant.matching import Matcher, held

RANDOM = np.random.default_rng(0)


def matrix(rows, columns=64):
    return RANDOM.standard_normal((rows, columns), np.float32)


def test_matrices_are_found_when_split_shuffled_interleaved_or_ruined():
    q, k, v, gate, up, down = matrix(64), matrix(32), matrix(32), *map(matrix, (96, 96, 64))

    def interleaved(rows):
        return rows.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(rows.shape)

    ruined, later = matrix(96), matrix(96)
    file = [v, interleaved(k), interleaved(q), up, ruined, down, later]
    matcher = Matcher([*map(held, file)], head_size=16)
    wanted = {"qkv_proj": np.vstack([q, k, v]), "gate": gate, "up": up, "down": down}
    noisy = {name: held(values + 0.1 * matrix(*values.shape)) for name, values in wanted.items()}
    found = matcher.match(noisy | {"absent": held(matrix(8, 16))})
    assert found.keys() == wanted.keys()
    for name, values in (wanted | {"gate": ruined}).items():
        np.testing.assert_array_equal(found[name].read(slice(None)), values)
    np.testing.assert_array_equal(
        matcher.match({"next": held(later)})["next"].read([3]), later[[3]]
    )
