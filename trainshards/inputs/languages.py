"""Programming languages: their file extensions, and the line that names each for CodeGeeX."""

from trainshards.core.errors import UsageError

# By the form of the comment: the name as the model saw it, and the file extensions.
_LANGUAGES = {
    "// language: {}": {
        "C": "c h",
        "C++": "cpp cc cxx hpp hh hxx c++",
        "C#": "cs",
        "Cuda": "cu cuh",
        "Dart": "dart",
        "Lua": "lua",
        "Objective-C": "",
        "Objective-C++": "mm",
        "swift": "swift",
        "Java": "java",
        "Scala": "scala",
        "PHP": "php",
        "Go": "go",
        "JavaScript": "js jsx mjs cjs",
        "TypeScript": "ts tsx",
        "Rust": "rs",
        "Kotlin": "kt kts",
        "Pascal": "pas",
        "Groovy": "groovy",
        "ActionScript": "as",
        "Solidity": "sol",
        "Cobol": "cob cbl",
    },
    "# language: {}": {
        "Python": "py pyi",
        "Perl": "pl pm",
        "Shell": "sh bash",
        "Ruby": "rb",
        "R": "r",
        "GDScript": "gd",
        "Julia": "jl",
        "Elixir": "ex exs",
        "PowerShell": "ps1",
    },
    "% language: {}": {"Prolog": "", "TeX": "tex", "Matlab": "", "Erlang": "erl"},
    "; language: {}": {"Lisp": "lisp", "Scheme": "scm", "Assembly": "asm s", "Clojure": "clj"},
    "-- language: {}": {"SQL": "sql", "Lean": "lean", "Haskell": "hs"},
    "' language: {}": {"Visual Basic": "vb", "Basic": "bas", "Excel": ""},
    "<!--language: {}-->": {"Vue": "vue", "Markdown": "md", "HTML": "html htm"},
    "/* language: {} */": {"CSS": "css"},
    "!language: {}": {"Fortran": "f f90 f95"},
    "{{language: {}}}": {"Delphi": "dpr"},
    "* language: {}": {"Abap": "abap"},
}
_ALL = [
    (form.format(name) + "\n", name.lower(), suffixes.split())
    for form, languages in _LANGUAGES.items()
    for name, suffixes in languages.items()
]
_BY_SUFFIX = {f".{suffix}": tag for tag, _, suffixes in _ALL for suffix in suffixes}
_BY_NAME = {name: tag for tag, name, _ in _ALL}
_ALIASES = {"csharp": "c#", "objectivec": "objective-c"}


def tag_for_suffix(suffix: str) -> str:
    """The line that names the language of files with this extension.

    It is empty if the extension is unknown or, like .m, belongs to several languages.
    """
    return _BY_SUFFIX.get(suffix, "")


def is_program(suffix: str) -> bool:
    """Whether the extension is that of a language, other than one for writing prose."""
    return suffix in _BY_SUFFIX and suffix not in (".md", ".html", ".htm", ".tex")


def tag_for_language(language: str) -> str:
    """The line that names a language, given by its name or extension. "none" gives no line."""
    name = _ALIASES.get(language.lower(), language.lower())
    tag = _BY_NAME.get(name) or tag_for_suffix(f".{name}")
    if not tag and name != "none":
        raise UsageError(
            f"there is no language {language!r}; choose from none, {', '.join(sorted(_BY_NAME))}"
        )
    return tag
