import numpy as np
import pytest


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_device(request):
    """Calls a function with its arrays on a device, and brings the results back."""
    if request.param == "host":
        return lambda function, *arguments: function(*arguments)
    import cupy

    def each(convert, value):
        if isinstance(value, tuple | list):
            return type(value)(each(convert, member) for member in value)
        return convert(value)

    def there(value):
        return cupy.asarray(value) if isinstance(value, np.ndarray) else value

    def back(value):
        return None if value is None else value.get()

    return lambda function, *arguments: each(back, function(*each(there, arguments)))
