"""The forms that a config is held in give what a clean dict gives."""

import argparse
import collections
import dataclasses
import json
import types

import numpy as np
import pytest
import torch

import pe_kernels as pe
from tests.configs.reading import HEAD, LINEAR, YARN, YARN_GAIN, assert_turns, ladder, read, yarn

CONFIG = HEAD | {"rope_scaling": LINEAR}
PARAMS = {"dim": 32, "n_heads": 4, "rope_theta": 100.0}


def write(path, config):
    path.write_text(json.dumps(config))
    return path


@pytest.mark.parametrize("name", ["config.json", "params.json"])
def test_a_file_or_its_folder(tmp_path, name):
    path = write(tmp_path / name, CONFIG)
    for form in (path, str(path), tmp_path, str(tmp_path)):
        assert_turns(read(form), ladder() / 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    assert_turns(read(tmp_path), ladder() / 2)


def test_a_folder_with_both_files_is_read_only_if_they_agree(tmp_path):
    write(tmp_path / "params.json", PARAMS)
    write(tmp_path / "config.json", HEAD)
    assert_turns(read(tmp_path), ladder())
    write(tmp_path / "config.json", CONFIG)
    with pytest.raises(ValueError, match=r"config\.json and params\.json"):
        read(tmp_path)


@pytest.mark.parametrize(
    "content",
    [b"", b'{"head_dim": 8,}', b"[1]", b"head_dim: 8", b"\x80\x02\xff", b"[" * 100_000],
    ids=["empty", "comma", "list", "yaml", "binary", "deep"],
)
def test_a_malformed_file_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"config\.json must") as caught:
        read(tmp_path)
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("", "nothing"),
        (" \n", "nothing"),
        ("// mine\n{}", "'// mine"),
        ("```json\n{}\n```", "'```"),
    ],
)
def test_a_file_that_is_not_json_says_so(tmp_path, text, found):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json .* is not JSON: got {found}"):
        read(tmp_path)


def test_a_key_that_a_file_gives_twice(tmp_path):
    path, text = tmp_path / "config.json", json.dumps(CONFIG)[:-1]
    path.write_text(text + ', "rope_scaling": null}')
    with pytest.raises(ValueError, match=r"'rope_scaling' is given as .* and as None"):
        read(path)
    path.write_text(text + ', "rope_theta": 100, "dtype": "a", "dtype": "b"}')
    assert_turns(read(path), ladder() / 2)


def test_a_path_without_a_config(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json or params\.json"):
        read(tmp_path)
    for name in ("some-lab/some-model", "", "x" * 10**6):
        with pytest.raises(FileNotFoundError, match="does not exist") as caught:
            read(name)
        assert len(str(caught.value)) < 400


@dataclasses.dataclass(slots=True)
class Scaling:
    rope_type: str = "linear"
    factor: float = 2.0


@dataclasses.dataclass
class Arguments:
    width: int = 8
    rope_scaling: Scaling = dataclasses.field(default_factory=Scaling)
    rope_theta = 100.0  # not a field

    @property
    def head_dim(self):
        return self.width


@pytest.mark.parametrize(
    "config",
    [
        types.SimpleNamespace(**HEAD, rope_scaling=types.SimpleNamespace(**LINEAR)),
        argparse.Namespace(**CONFIG),
        Arguments(),
        collections.namedtuple("Config", CONFIG)(**CONFIG),
        types.SimpleNamespace(text_config=Arguments()),
        *({key: CONFIG} for key in ("llm_config", "language_config", "thinker_config")),
        {"thinker_config": {"text_config": CONFIG}, "talker_config": {"hidden_size": 4} | HEAD},
        {"text_config": CONFIG, "llm_config": CONFIG},
        CONFIG | {"text_config": HEAD | {"rope_parameters": {"type": "linear", "factor": 2}}},
        HEAD | {"rope_scaling": {"type": " Linear", "rope_type": "LINEAR\n", "factor": 2}},
        {"head_dim": "8", "rope_theta": "1e2", "rope_scaling": LINEAR | {"factor": " 2.0"}},
        CONFIG | {"head_dim": np.int64(8), "dtype": np.float32, "mask": torch.ones(2, 2)},
    ],
)
def test_objects_nesting_and_text(config):
    assert_turns(read(config), ladder() / 2)


def test_text_for_a_type_a_flag_and_the_entries_of_a_list():
    rope = read(HEAD | {"rope_scaling": YARN | {"rope_type": "YaRN", "truncate": "False"}})
    assert_turns(rope, yarn(truncate=False), gain=YARN_GAIN)
    scaling = {"type": "longrope", "short_factor": ["2e0"] * 4, "long_factor": [3] * 4}
    rope = read(HEAD | {"max_position_embeddings": "6.4e1", "rope_scaling": scaling}, seq_len=9)
    assert_turns(rope, ladder() / 2)


@pytest.mark.parametrize("config", [Arguments, torch.nn.Linear(1, 1), torch.ones(1), [HEAD], 3])
def test_what_is_not_a_config(config):
    with pytest.raises(TypeError, match="config must be a dict, a config object or a path"):
        read(config)


def test_a_model_wider_than_any_head():
    config = {"hidden_size": 131072, "num_attention_heads": 1024, "rope_theta": 100.0}
    assert_turns(read(config), ladder(dim=128))


def nested(key, value, depth=10_000):
    for _ in range(depth):
        value = {key: value} if key else [value]
    return value


HUGE = {
    "list": lambda: [1, 2] * 500_000,
    "text": lambda: "x" * 10**6,
    "int": lambda: 10**5000,
    "lists": lambda: nested(None, 1),
    "dicts": lambda: nested("text_config", 1),
}


@pytest.mark.parametrize("kind", HUGE)
@pytest.mark.parametrize(
    "key",
    ["rope_theta", "head_dim", "mrope_section", "rope_type", "rope_scaling", "text_config"],
)
def test_huge_values_give_short_messages(key, kind):
    entry = {key: HUGE[kind]()}
    if key == "rope_type":
        entry = {"rope_scaling": entry | {"factor": 2}}
    with pytest.raises((TypeError, ValueError)) as caught:
        read(HEAD | entry)
    assert len(str(caught.value)) < 400


def test_depth_and_cycles_elsewhere_do_no_harm():
    config = HEAD | {"notes": nested("a", 1), "history": nested(None, 1)}
    config["itself"] = {"again": config["notes"]}
    config["itself"]["itself"] = config["itself"]
    assert_turns(read(config), ladder())
    with pytest.raises(ValueError, match=r"a\.a\.rope_magic") as caught:
        pe.Rotary.from_config(HEAD | nested("a", {"rope_magic": 1}), layout="half")
    assert len(str(caught.value)) < 400


def test_only_an_unscaled_rotation_keeps_its_base():
    assert read(HEAD).base == 100.0
    assert read(HEAD).frequencies.tolist() == [100.0 ** (-i / 4) for i in range(4)]
    for changed in (CONFIG, HEAD | {"model_type": "nanochat"}, HEAD | {"rotary_dim": 3}):
        assert read(changed).base is None
