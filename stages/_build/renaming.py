"""Build's `rename`: regular expressions on the keys of a weights file."""

from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._regex import replacer
from trainprep.stages._build.checkpoints import Checkpoint


def rename(checkpoint: Checkpoint, rules: list[tuple[str, str]], key: str) -> dict[str, str]:
    """Apply the rules in order, each to the result of the last. Returns the changed keys."""
    if not rules:
        return {}
    root = checkpoint.root
    names = {name: name for name in checkpoint.names() if name.startswith(root)}
    tensors = [name for name in checkpoint.entries if name in names]
    for pattern, new in rules:
        replace = replacer(pattern, new)
        results = {old: replace(name.removeprefix(root)) for old, name in names.items()}
        if not any(results[old][1] for old in tensors):
            seen = [names[old].removeprefix(root) for old in tensors]
            raise _unmatched(pattern, seen, checkpoint, key)
        names = {old: root + result[0] for old, result in results.items()}
    firsts: dict[str, str] = {}
    for old in tensors:
        if (first := firsts.setdefault(names[old], old)) != old:
            one, other, both = (each.removeprefix(root) for each in (first, old, names[old]))
            text = f"gives {one} and {other} of {checkpoint.path.name} the same name, {both}."
            hint = "Narrow the pattern, or give the key that you do not want another name."
            raise RecipeError(problem(key, text, hint))
    checkpoint.rename(names)
    changed = (old for old in tensors if names[old] != old)
    return {old.removeprefix(root): names[old].removeprefix(root) for old in changed}


def _unmatched(pattern: str, keys: list[str], checkpoint: Checkpoint, key: str) -> RecipeError:
    hints = [f"Its keys, after any earlier rule, are {listing(keys, 4)}."]
    if pattern.startswith("^"):
        anywhere = replacer(pattern[1:], "")
        if inner := next((each for each in keys if anywhere(each)[1]), None):
            hints.append(f"Without `^` it matches {inner}: prefixes are stripped after renaming.")
    if "\\\\" in pattern:
        hints.append("Inside single quotes, write each backslash once.")
    return RecipeError(problem(key, f"'{pattern}' matches no key of {checkpoint.path}.", *hints))
