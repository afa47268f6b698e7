"""The exception that `save` raises for an unsupported object."""


class UnstorableError(TypeError):
    """Part of the object cannot be written as data. Nothing was written.

    Examples
    --------
    >>> from conformalize import conformal_model, from_function, save
    >>> model = conformal_model(from_function(lambda X: [0] * len(X))).fit([[0]] * 9, range(1, 10))
    >>> try:
    ...     save(model, "model.conformalize")
    ... except UnstorableError as error:
    ...     print(str(error).partition(":")[0])
    The function <lambda> cannot be saved
    """
