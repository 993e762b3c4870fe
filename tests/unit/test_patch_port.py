"""`patches port`: the target keeps its layout, and a change of meaning is refused."""

import pytest

from fp8build.util.errors import Failed
from porting import moved


@pytest.mark.parametrize(
    ("path", "old", "new", "target", "expected"),
    [
        pytest.param(
            "a.c", "f(a, b);\n", "f(a, c);\n", "f (a,   b) ;\n", "f (a,   c) ;\n", id="spacing"
        ),
        pytest.param(
            "a.c",
            "void f() {\n  a();\n}\n",
            "void f() {\n  a();\n  if (x) {\n    b();\n  }\n}\n",
            "void f()\n{\n\ta();\n}\n",
            "void f()\n{\n\ta();\n\tif (x) {\n\t\tb();\n\t}\n}\n",
            id="tabs",
        ),
        pytest.param(
            "a.c",
            "void f() {\n  a();\n}\n",
            "void f() {\n#ifdef X\n  a();\n#endif\n}\n",
            "void f() { a(); }\n",
            "void f() {\n#ifdef X\n  a();\n#endif\n}\n",
            id="preprocessor",
        ),
        pytest.param(
            "a.c",
            "a();\nb();\n",
            "a(); // why\nb();\n",
            "a(); b();\n",
            "a(); // why\nb();\n",
            id="a comment hides no code",
        ),
        pytest.param(
            "a.c",
            "// one two three\na();\n",
            "// one 2 three\nb();\n",
            "// one\n// two three\na();\n",
            "// one\n// 2 three\nb();\n",
            id="rewrapped comment",
        ),
        pytest.param(
            "a.c",
            "// old words\na(1);\nb();\n",
            "// old words\na(2);\nb();\n",
            "/* new */\na(1); // own\nb();\n",
            "/* new */\na(2); // own\nb();\n",
            id="other comments",
        ),
        pytest.param(
            "a.c", "a();\n", "#include <x>\na();\n", "a ();\n", "#include <x>\na ();\n", id="top"
        ),
        pytest.param("a.c", "a();\n", "a();\nb();\n", "a ();\n", "a ();\nb();\n", id="end"),
        pytest.param(
            "a.c",
            "a();\nb();\n",
            "a();\nc();\nb();\n",
            "a ();\r\nb ();\r\n",
            "a ();\r\nc ();\r\nb ();\r\n",
            id="CRLF",
        ),
        pytest.param(
            "a.py",
            "x = ['a', 'b']\n",
            "x = ['a', 'b', 'c']\n",
            'x = [\n    "a",\n    "b",\n]\n',
            'x = [\n    "a",\n    "b", \'c\',\n]\n',
            id="quotes and commas",
        ),
        pytest.param(
            "a.py",
            "def f():\n  a()\n  b()\n",
            "def f():\n  if x:\n    a()\n  b()\n",
            "def f():\n    a()\n    b()\n",
            "def f():\n    if x:\n        a()\n    b()\n",
            id="Python's indentation",
        ),
        pytest.param(
            "a.py",
            "if x:\n  a()\nb()\n",
            "if x:\n  a()\n  b()\n",
            "if x:\n    a()\nb()\n",
            "if x:\n    a()\n    b()\n",
            id="only indentation changes",
        ),
    ],
)
def test_the_target_keeps_its_layout(path, old, new, target, expected):
    assert moved(path, old, new, target) == expected


@pytest.mark.parametrize(
    ("path", "old", "new", "target", "said"),
    [
        ("a.c", 'f("a b");\n', 'g("a b");\n', 'f("a  b");\n', "has changed"),
        ("a.c", "x = a - -b;\n", "y = a - -b;\n", "x = a--b;\n", "has changed"),
        ("a.c", "f(1);\n", "f(2);\n", "// f(1);\n", "has changed"),
        ("a.c", "a();\n", "a();\nb();\n", "a ();\nb ();\n", "already has this change"),
        ("a.py", "if x:\n a()\n b(1)\n", "if x:\n a()\n b(2)\n", "if x:\n a()\nb(1)\n", "nested"),
    ],
)
def test_a_difference_in_meaning_is_no_layout(path, old, new, target, said):
    with pytest.raises(Failed, match=said):
        moved(path, old, new, target)
