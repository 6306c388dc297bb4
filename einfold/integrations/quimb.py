"""quimb's contractions, and those inside its linear operators, on einfold."""

_replaced: list[tuple[str | None, str | None]] = []


def install() -> None:
    """Make einfold quimb's default backend, in all threads."""
    import quimb.tensor as qtn

    if not _replaced:
        _replaced.append((qtn.get_contract_backend(), qtn.get_tensor_linop_backend()))
    _use("einfold", "einfold")


def uninstall() -> None:
    """Go back to the backends that `install` found."""
    if _replaced:
        _use(*_replaced.pop())


def _use(for_networks: str | None, for_operators: str | None) -> None:
    import quimb.tensor as qtn

    qtn.set_contract_backend(for_networks)
    qtn.set_tensor_linop_backend(for_operators)
