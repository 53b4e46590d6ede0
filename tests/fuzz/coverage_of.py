"""Lets atheris see the branches of modules that are already imported."""


def instrument(module):
    import atheris

    for value in vars(module).values():
        for function in vars(value).values() if isinstance(value, type) else [value]:
            if hasattr(function, "__code__") and function.__module__ == module.__name__:
                atheris.instrument_func(function)
