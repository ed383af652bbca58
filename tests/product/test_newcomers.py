"""The mistakes of someone who comes from NumPy, torch, ggml's C API or llama.cpp's flags.

Each works, or says what was meant. A case is a line of Python or a command line.
"""

import contextlib
import copy
import inspect
import itertools
import pickle
import shlex
import shutil
import warnings

import gguf
import numpy as np
import pytest
from formats.building import layered_trace, write_gguf
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import ggnb as gg
from ggnb import ops
from ggnb._cli import main
from ggnb._ipython import _magic
from support import needs


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(needs.DATA / "recorded-v1.ggtrace", "run.ggtrace")
    a, trace = np.ones((2, 32), np.float32), layered_trace(2)
    write_gguf("m.gguf", {"w": a})
    return {
        "gg": gg,
        "ops": ops,
        "np": np,
        "gguf": gguf,
        "a": a,
        "ids": ops.tensor([0, 1]),
        "x": ops.tensor(a, name="x"),
        "trace": trace,
        "value": trace["l_out-0"],
        "recording": gg.Recording("run.ggtrace"),
        "model": gg.load("m.gguf"),
        "report": gg.Report(checked=1),
    }


WORK = [
    "'product' in recording and 'l_out-3' not in recording",
    "recording[1] in recording and recording[1]['out'] in recording and trace not in recording",
    "1 in recording and 2 not in recording",
    "'l_out-0' in trace.graph and value.tensor in trace.graph and x not in trace.graph",
    "value in trace and 0 in trace and len(trace) not in trace and model[0] not in trace",
    "len(value) == 8 and value[0, 0] in value and 1e9 not in value",
    "int(gg.run(ops.sum(x))[-1]) == 64 and f'{gg.run(ops.sum(x))[-1]:.1f}' == '64.0'",
    "all(f'evaluation {n} of' in repr(recording[n]) for n in range(2))",
    "len(trace.find(op='mul_mat')) == 2",
    # These are no mistakes, and get no warning.
    "trace.find(op='ROPE') == trace.find('l_out-9') == trace.find('Qcur-*') == []",
    "trace.find('cube', op='ADD') == []",
]
WARN = {
    "trace.find(op='MATMUL')": "no op 'MATMUL'. Did you mean 'MUL_MAT'?",
    "trace.find(op='softmax')": "Did you mean 'SOFT_MAX'?",
    "trace.find(op='GGML_OP_ADD')": "Did you mean 'ADD'?",
    "trace.find(op=ops.mul_mat)": "Did you mean 'MUL_MAT'?",
    "trace.find(op='UNARY')": "such as 'SILU'",
    "trace.find('MUL_MAT')": "find(op='MUL_MAT')",
    "trace.find('l_out')": "Did you mean 'l_out*'?",
    "trace.find('L_OUT-0')": "Did you mean 'l_out-0'?",
    "trace.find('l_out-.*')": "not a regular expression",
    "'l_out-*' in trace": "Use find('l_out-*')",
    "gg.diagnose(model, prompt='Hi')": "no --hf, so it has no effect",
}
# Python's own kind of error, which programs may be catching.
ATTRIBUTE_ERRORS = {
    "ops.matmul": "ops.mul_mat(a, b), whose operands are in another order",
    "ops.ggml_mul_mat": "Did you mean 'mul_mat'?",
    "ops.MUL_MAT": "Did you mean 'mul_mat'?",
    "ops.softmax": "'soft_max'",
    "ops.rmsnorm": "'rms_norm'",
    "ops.ggml_rope_ext": "'rope'? It stands for all",
    "ops.reshape_3d": "'reshape'",
    "ops.ggml_new_tensor_2d": "ops.tensor(array)",
    "ops.zeros": "ops.tensor(array)",
    "gg.mul_mat": "gg.ops.mul_mat",
    "gg.chek": "'check'",
    "gg.open": "gg.load",
    "gg.models.gpt2": "gg.record",
    "x.numpy()": "gg.run(tensor)",
    "x.dtype": ".type",
    "x.reshape(64)": "ops.reshape(tensor",
    "value.mean()": ".stats.mean",
    "value.T": ".numpy().T",
    "trace.keys()": ".find(",
    "trace.nodes": ".graph.nodes",
    "trace.graph.leafs": ".leaves",
    "recording.find('out')": "recording.first().find",
    "report.passed": ".ok",
    "setattr(gg.show(trace), 'color', 'op')": ".colour",
}
TYPE_ERRORS = {
    "ops.input('x', shape=(2, 3))": "Did you mean 'ne'? ne lists the fastest axis first",
    "ops.reshape(x, shape=(64,))": "Did you mean 'ne'?",
    "ops.reshape(x, 32, 2)": "as ne=(…)",
    "ops.input('x', (2, 3))": "as ne=(…)",
    "ops.tensor(a, dtype='f16')": "Did you mean 'type'?",
    "ops.tensor(a, requires_grad=True)": "Did you mean 'param'?",
    "ops.soft_max(x, axis=-1)": "along ne[0]",
    "ops.concat(x, x, axis=0)": "'dim'? It counts as ne does",
    "ops.concat([x, x], 0)": "It is concat(a, b, dim)",
    "ops.rms_norm(x, 1e-5)": "as in eps=",
    "ops.rms_norm(x)": "it needs eps",
    "ops.conv_2d(x, x, stride=2)": "conv_2d: there is no keyword 'stride'. Did you mean 's0'?",
    "x @ x": "in another order",
    "x[0]": "ops.view",
    "gg.Tensor(a)": "gg.ops.tensor(array)",
    "gg.run(x, x=a)": "{'x': array}",
    "gg.run(x, n_threads=1)": "Did you mean 'threads'?",
    "gg.show(trace, color='op')": "Did you mean 'colour'?",
    "gg.show(trace).step('a')": "count is a whole number, but got 'a'",
    "gg.compare(trace, trace, atol=1)": "accept=",
    "gg.compare(trace, hf='owner/name')": "gg.from_transformers",
    "gg.record('true', prompt='Hi')": "go in its command",
    "gg.record('true', '-m', 'm.gguf')": "as a list",
    "gg.models.llama(model, tokens=[1])": "'token_ids'",
    "trace.predictions(top_k=3)": "Did you mean 'k'?",
    "len(report)": ".findings",
    "list(report)": ".findings",
    "float(value)": "of one element",
}
KEY_ERRORS = {"model.metadata['architecture']": "Did you mean 'general.architecture'?"}
ERRORS = {
    "ops.tensor(a, type=np.float16)": "Did you mean 'f16'?",
    "ops.tensor(a, type=a.dtype)": "Did you mean 'f32'?",
    "ops.cast(x, 'torch.bfloat16')": "Did you mean 'bf16'?",
    "ops.cast(x, 'fp16')": "Did you mean 'f16'?",
    "ops.cast(x, 'GGML_TYPE_Q8_0')": "Did you mean 'q8_0'?",
    "ops.cast(x, gguf.GGMLQuantizationType.Q8_0)": "Did you mean 'q8_0'?",
    "ops.get_rows(ids, x)": "its operands in the other order",
    "ops.mul(x, 2)": "x * 2",
    "ops.mul_mat(a, a)": "ops.tensor",
    "ops.conv_2d_direct(x, x, padding=1)": "Did you mean 'p0'?",
    "trace['l_out-*']": "find('l_out-*')",
    "trace['3']": "without quotes",
    "recording['out']": "recording.first()['out']",
    "value.format(digits=2)": "Did you mean 'precision'?",
    "gg.Graph([x])": "Graph(*tensors)",
    "gg.run(trace)": ".graph",
    "gg.run(recording)": ".first().graph",
    "gg.run('m.gguf')": "gg.record",
    "gg.check(trace.graph)": "gg.run",
    "model.predictions()": "holds only weights",
    "model.attention(0)": "holds only weights",
    "gg.save('out.npy', value)": "the object and then a path",
    "gg.save(report, 'out.json')": ".to_dict()",
    "gg.show('run.ggtrace')": "gg.load",
    "gg.show(trace, reference='run.ggtrace')": "gg.load",
    "gg.show(trace, backend='cpu')": "'native'",
    "gg.from_transformers('a', prompt='Hi', tokenizer='a')": "AutoTokenizer",
    "gg.save(report, 'bug.ipynb')": "gets a notebook beside it",
    "gg.load('https://hub.example/a/b')": "write hf://a/b.",
    "gg.load('https://hub.example/a/b/resolve/main/m.gguf?download=true')": "hf://a/b@main/m.gguf.",
    "gg.check('https://example.com/files/1/2/run.log')": "Download the file, and give its path.",
    "gg.check(gg.to_log(trace))": "Save it in one",
    "gg.diagnose(gg.to_log(trace))": "save it in a file",
    "gg.diagnose('can\\'t load\\nthe model')": "save it in a file",
    "gg.diagnose('truee -m m.gguf\\n -p Hi')": "starts with 'truee' is no command",
    "gg.diagnose('true -m m.gguf\\n -n 1', prompt='Hi')": "true -m m.gguf -n 1 -p Hi",
    "gg.Recording('m.gguf')": "gg.load",
    "gg.record('m.gguf')": "a model, not a program",
    "gg.record('./m.gguf')": "`llama-completion -m ./m.gguf",
    "gg.record('run.ggtrace', out='a.ggtrace')": "a recording already",
    "gg.record(['true -m m.gguf'])": "each of its words apart",
    "gg.record('-m m.gguf')": "name comes before its options",
    "gg.record('GGML_VK_DISABLE_F16=1 true')": "`env`",
    "gg.record('truee')": "Did you mean 'true'",
    "gg.record('false | cat')": "sh -c",
    "gg.record('true', output='a.ggtrace')": "out= names the file",
    "gg.record('true', layers='0-3')": "range(4), not '0-3'",
    "gg.diagnose(['true'], prompt='Hi')": "true -p Hi",
}
COMMANDS = {
    "record true -m m.gguf": "Put -- before the program: ggnb record -- true -m m.gguf",
    "record -o a.ggtrace --keep a true": "ggnb record -o a.ggtrace --keep a -- true",
    "record not-built-yet -m m.gguf": "ggnb record -- not-built-yet -m m.gguf",
    "record m.gguf": "a program, not a file",
    "record -- m.gguf": "a model, not a program",
    "record -m m.gguf": "-m is the program's option, so it goes after --",
    "record --prompt Hi -- true": "ggnb record -- true --prompt",
    "record -- false --keep a": "ggnb's own options go before the --",
    "diagnose true -m m.gguf -p Hi": "ggnb diagnose -- true -m m.gguf -p Hi",
    "diagnose --hf owner/name true -m m.gguf": "ggnb diagnose --hf owner/name -- true -m m.gguf",
    "diagnose --prompt Hi -- true -m m.gguf": "after --: true -m m.gguf -p Hi",
    "diagnose -p Hi -- true": "-p is the program's option",
    "diagnose --reference run.ggtrace run.ggtrace": "Did you mean '--against'?",
    "check -- true -m m.gguf": "ggnb diagnose -- true -m m.gguf",
    "print": "required: FILE\n",
    "check -": "Save it in one",
    "check -m m.gguf": "by its name alone",
    "check m.gguf --jsno": "Did you mean '--json'?",
    "check m.gguf --hf owner/name": "an option of compare and diagnose",
    "check m.gguf run.ggtrace": "ggnb compare m.gguf run.ggtrace",
    "html run.ggtrace a.html": "ggnb html run.ggtrace -o a.html",
    "chek m.gguf": "Did you mean 'check'?",
    "diff a b": "Did you mean 'compare'?",
    "m.gguf": "ggnb diagnose m.gguf",
    "true -m m.gguf": "ggnb diagnose -- true -m m.gguf",
    "-- true": "ggnb diagnose -- true",
}
MAGICS = {
    "record m.gguf": "a model, not a program",
    "record --prompt Hi -- true": "%ggnb record -- true --prompt",
    "diagnose true -m m.gguf": "%ggnb diagnose -- true -m m.gguf",
    "show trace --color op": "Did you mean '--colour'?",
    "chek trace": "Did you mean 'check'?",
    "check m.ggf": "is no file",
    "check trace.nodes": ".graph.nodes",
}


def test_what_can_work_does(names):
    with warnings.catch_warnings(action="error"):
        for line in WORK:
            assert eval(line, names), line


def test_an_empty_result_that_looks_like_a_mistake_warns_at_the_users_line(names):
    for line, words in WARN.items():
        with pytest.warns(UserWarning) as caught:  # noqa: PT030
            eval(compile(line, "cell", "eval"), names)
        assert [(words in str(w.message), w.filename) for w in caught] == [(True, "cell")], line


@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        (AttributeError, ATTRIBUTE_ERRORS),
        (TypeError, TYPE_ERRORS),
        (KeyError, KEY_ERRORS),
        (gg.Error, ERRORS),
    ],
)
def test_an_error_says_what_was_meant(names, kind, cases):
    for line, words in cases.items():
        with pytest.raises(gg.Error) as caught:
            eval(line, names)
        assert isinstance(caught.value, kind), line
        assert words in str(caught.value), line


def test_a_command_line_is_told_what_was_meant(names, capfd):
    for line, words in COMMANDS.items():
        try:
            status = main(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        assert status, line
        assert words in capfd.readouterr().err, line


def test_so_is_the_magic(names):
    shell = InteractiveShell.instance()
    shell.push(names)
    try:
        for line, words in MAGICS.items():
            with pytest.raises((UsageError, gg.Error)) as caught:
                _magic(shell, line)
            assert words in str(caught.value), line
    finally:
        shell.drop_by_id(names)


def public_functions():
    members = (getattr(module, n) for module in (gg, gg.models, ops) for n in module.__all__)
    return list(filter(inspect.isfunction, members))


def test_every_function_answers_a_wrong_keyword_and_a_missing_argument():
    for function in public_functions():
        for keywords in ({}, {"nonsense": 1}):
            with pytest.raises(gg.Error, match=rf"It is {function.__name__}\("):
                function(**keywords)


def test_every_op_answers_any_argument_with_a_tensor_or_an_error(names):
    x, wrong = names["x"], [None, -1, 1.5, "text", ["a"], {}, len, *map(names.get, ["a", "value"])]
    for function in (getattr(ops, name) for name in ops.__all__):
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
        needed = (p for p in named if p.default is p.empty)
        usual = {p.name: x if "Tensor" in str(p.annotation) else 1 for p in needed}
        for parameter in named:
            for argument in wrong:
                try:
                    result = function(**usual | {parameter.name: argument})
                except gg.Error:
                    continue
                assert isinstance(result, gg.Tensor)


@pytest.mark.slow
def test_every_tool_and_method_answers_any_argument_with_a_result_or_an_error(names, exhaustive):
    trace, recording, x = names["trace"], names["recording"], names["x"]
    wrong = [names["a"]]
    if exhaustive:
        wrong += [None, -1, 1.5, ["a"], {}, *map(names.get, ["value", "x", "report"])]
    finding = gg.check(gg.run(ops.log(ops.tensor([-1.0])))).findings[0]
    usual = dict.fromkeys(["obj", "ref", "trace"], trace) | {"run": recording, "finding": finding}
    usual |= dict.fromkeys(["source", "command_or_run"], "run.ggtrace") | {"path": "a.npz"}
    usual |= {"graph": -x, "loss": ops.sum(x), "library": ".", "layer": 0, "patch": {}, "node": 0}
    view, apart = gg.show(gg.Graph(-x)), ("record", "from_torch", "from_transformers")
    functions = [getattr(gg, name) for name in gg.__all__ if name not in apart]
    methods = [trace.attention, trace.experts, trace.find, trace.predictions, names["value"].format]
    methods += [view.back, view.edit, view.outline, view.run_to, view.step]
    methods.append(lambda number=0: setattr(view, "evaluation", number))
    for function in [*filter(inspect.isfunction, functions), *methods]:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
        named = [p for p in named if exhaustive or p.name != "hf"]  # which imports transformers
        needed = {p.name: usual[p.name] for p in named if p.default is p.empty}
        for parameter, argument in itertools.product(named, wrong):
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(gg.Error):
                function(**needed | {parameter.name: argument})
    assert gg.to_dot(trace, layers=np.arange(2)) == gg.to_dot(trace, layers=[0, 1])
    assert str(gg.diagnose(recording, evaluations=np.array([1]))) == str(
        gg.diagnose(recording, evaluations=[1])
    )


def test_the_answers_leave_pythons_own_protocols_alone(names):
    x, value = names["x"], names["value"]
    assert not any(hasattr(it, "dtype") or "dtype" in dir(it) for it in (x, value))
    assert getattr(ops, "matmul", None) is getattr(gg, "open", None) is None
    assert names["model"].metadata.get("absent", 1) == 1
    assert np.mean(value) == pytest.approx(value.stats.mean, rel=1e-5)
    assert gg.run(ops.tensor(np.zeros((0, 3))))[0]
    assert copy.copy(x).name == "x"
    assert all(pickle.loads(pickle.dumps(f)) is f for f in public_functions())
    assert ops.neg(x).origin.file == __file__
