"""What the public classes do not have, though their likes in NumPy and torch do."""

MUL_MAT = (
    "ggml's product is ops.mul_mat(a, b), whose operands are in another order: in NumPy's terms it "
    "is b @ a.T, so the weight comes first, as in ops.mul_mat(weight, x)."
)
_RUN_IT = "A Tensor says what to compute. gg.run(tensor)[-1] is its Value, which has .numpy()."
_TYPE = "Its .type is ggml's name for it, such as 'f16'."
_SIZE = "It has .ne, in ggml's order, and .shape, in NumPy's."
_SAVE = "gg.save(it, path) writes it."
_FUNCTION = "Pass it to gg.{}."
_NAMES = "Iterate over it for each Value, which has a .name; .find('glob*') chooses some."

OF_TENSOR = {
    "numpy item tolist stats grad eval realize": _RUN_IT,
    "dtype": _TYPE,
    "ndim size numel": _SIZE,
    "matmul": MUL_MAT,
    "T": "Use ops.transpose(tensor).",
    "reshape view permute transpose repeat sum mean relu silu gelu sigmoid tanh exp log sqrt": (
        "Ops are functions: ops.{}(tensor, …)."
    ),
    "softmax": "Use ops.soft_max(tensor).",
    "contiguous": "Use ops.cont(tensor).",
    "astype to half float": "Use ops.cast(tensor, type).",
    "backward": _FUNCTION,
    "set_name": "Use .named(name).",
}
OF_VALUE = {
    "dtype": _TYPE,
    "ndim size numel": _SIZE,
    "min max mean std sum": "Use .stats.{}, or .numpy().{}().",
    "T item tolist flatten ravel reshape transpose astype argmax any all": "Use .numpy().{}.",
    "data values array cpu detach to_numpy": "Use .numpy().",
    "nb origin backend": "Use .tensor.{}.",
    "op_params": "Use .params.",
    "save": _SAVE,
}
OF_GRAPH = {
    "leafs": "Use .leaves.",
    "n_nodes": "Use len(graph.nodes).",
    "run compute eval": "gg.run(graph) computes it.",
    "find": "The Trace that gg.run(graph) gives has it.",
    "show to_dot": _FUNCTION,
    "save": _SAVE,
}
OF_TRACE = {
    "keys values items names tensors": _NAMES,
    "get get_tensor": "Use trace[name], and `name in trace`.",
    "nodes leaves outputs": "Use .graph.{}.",
    "numpy shape stats": "Choose a Value first, as in trace[-1].{}.",
    "fields config": "Use .metadata.",
    "first sequences": "That is a Recording's. gg.load gives one evaluation, gg.Recording all.",
    "check audit compare diagnose show to_dot": _FUNCTION,
    "save": _SAVE,
}
OF_RECORDING = {
    "find graph metadata predictions attention experts": (
        "Choose an evaluation first, as in recording.first().{} or recording[-1].{}."
    ),
    "keys values items names tensors nodes": "It is a list of Traces; .first() gives one.",
    "evaluations traces": "It is itself the list of them.",
    "check audit compare diagnose show to_dot": _FUNCTION,
    "save": _SAVE,
}
OF_REPORT = {
    "passed success failed status": "Use .ok or .verdict.",
    "errors issues results": "Use .findings.",
    "kind node message fix": "That is a Finding's, as in report.findings[0].{}.",
    "json to_json": "Use .to_dict().",
    "summary": "print(report) gives it.",
    "show": _FUNCTION,
}
OF_FINDING = {
    "name tensor value": "Its .node is the tensor's name, and its .index the tensor's number.",
    "save": _SAVE,
    "reduce": _FUNCTION,
}
NO_INDEXING = f"A Tensor cannot be indexed, but ops.view and ops.get_rows take parts. {_RUN_IT}"
NO_LIST = "A Report is no list or dict. Use its .findings, or its .to_dict()."
NO_CONSTRUCTOR = "gg.Tensor is not for calling. gg.ops.tensor(array) makes a leaf of an array."
