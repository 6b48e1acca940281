"""Every exported name has a complete docstring and a typed signature, since the reference is generated from them."""

import ast
import inspect
import re
import textwrap
from importlib import import_module

import pytest

PUBLIC_MODULES = [
    "secagg",
    "secagg.dp",
    "secagg.dp.noisy",
    "secagg.transport",
    "secagg.testing",
    "secagg.fl",
    "secagg.fl.algorithms",
    "secagg.fl.analytics",
    "secagg.fl.adapters.ddp",
    "secagg.fl.adapters.flower",
    "secagg.fl.adapters.nvflare",
    "secagg.fl.adapters.opacus",
    "secagg.fl.adapters.ray",
    "secagg.fl.heterogeneity",
    "secagg.fl.keyfiles",
    "secagg.fl.leakage",
    "secagg.fl.metrics",
    "secagg.fl.partition",
    "secagg.fl.report",
    "secagg.fl.site_check",
    "secagg.fl.tasks",
]
# The host library declares these signatures with Any, or passes keywords of its own.
HOST_SIGNATURES = {"Accountant.state_dict", "Accountant.load_state_dict", "SecureDDP.join_hook"}


def find_function_problems(name, node, docstring, has_result=True):
    arguments = [*node.args.posonlyargs, *node.args.args, node.args.vararg, *node.args.kwonlyargs, node.args.kwarg]
    arguments = [argument for argument in arguments if argument and argument.arg not in ("self", "cls")]
    is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
    if not docstring:
        yield f"{name} has no docstring"
        return
    for argument in arguments:
        if not re.search(rf"Args:.*^\s+\**{argument.arg}:", docstring, re.DOTALL | re.MULTILINE):
            yield f"{name} does not document {argument.arg} under Args"
    returns_value = has_result and not is_property and ast.unparse(node.returns) not in ("None", "NoReturn")
    if returns_value and not re.search("Returns:|Yields:", docstring):
        yield f"{name} has no Returns"
    if any(isinstance(child, ast.Raise) for child in ast.walk(node)) and "Raises:" not in docstring:
        yield f"{name} has no Raises"
    if name not in HOST_SIGNATURES:
        annotations = [ast.unparse(argument.annotation) for argument in arguments] + [ast.unparse(node.returns)]
        if any(re.search(r"\bAny\b", annotation) for annotation in annotations):
            yield f"{name} has Any in its signature"
        if node.args.kwarg and not ast.unparse(node.args.kwarg.annotation).startswith("Unpack["):
            yield f"{name} has untyped **{node.args.kwarg.arg}"


def find_problems(name, value):
    node = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    docstring = ast.get_docstring(node)
    if not isinstance(node, ast.ClassDef):
        yield from find_function_problems(name, node, docstring)
        return
    if not docstring:
        yield f"{name} has no docstring"
        return
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and "ClassVar" not in ast.unparse(member.annotation):
            field = member.target.id
            if not field.startswith("_") and not re.search(rf"^\s+{field}:", docstring, re.MULTILINE):
                yield f"{name} does not document the field {field}"
        elif isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
            if member.name == "__init__":
                yield from find_function_problems(name, member, docstring, has_result=False)
            elif not member.name.startswith("_"):
                member_docstring = inspect.getdoc(getattr(value, member.name))
                yield from find_function_problems(f"{name}.{member.name}", member, member_docstring)


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_exports_are_documented_and_typed(module_name):
    module = import_module(module_name)
    exports = {name: getattr(module, name) for name in module.__all__}
    definitions = {
        name: value for name, value in exports.items() if inspect.isclass(value) or inspect.isfunction(value)
    }
    assert definitions
    assert [problem for name, value in definitions.items() for problem in find_problems(name, value)] == []
