"""The config's sections as the dotted keys that users write."""

from delta_hpc.workflow.stage import Values


def flattened(values: Values, prefix: str = "") -> Values:
    """Nested sections as dotted keys.

    >>> flattened({"catalog": {"position": {"x": "X"}, "where": ["X > 0"]}})
    {'catalog.position.x': 'X', 'catalog.where': ['X > 0']}
    """
    flat: Values = {}
    for key, value in values.items():
        if isinstance(value, list) and key == "tracers":
            value = {str(number): section for number, section in enumerate(value)}
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
