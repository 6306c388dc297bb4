"""Resident tensors: each owner's names, and who may read and change them."""

import asyncio
import json
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from einfold.errors import AccessError, NotFoundError, StorageError
from einfold.schemas.binary import sole_header
from einfold.schemas.forms import TensorForm, read_form, write_form
from einfold.schemas.names import Reference
from einfold.schemas.results import Stored, describe_form
from einfold.schemas.text import write_json
from einfold.server.database import Database, Statement
from einfold.server.files import File, Files


class ResidentTensor(NamedTuple):
    """One value of a resident tensor."""

    name: str
    file: File
    form: TensorForm
    is_shared: bool
    """Whether every owner may read it."""

    def info(self) -> Stored:
        info = {"name": self.name, **describe_form(self.form)}
        return info | ({"owner": self.file.owner} if self.is_shared else {})


class ResidentTensors:
    """Each owner's tensors. A name changes its value once the new file and its row are on disk."""

    def __init__(self, database: Database, files: Files) -> None:
        self._files = files
        self._by_owner: defaultdict[str, dict[str, ResidentTensor]] = defaultdict(dict)
        self._changing = asyncio.Lock()
        rows = database.read("SELECT owner, name, file, file_bytes, form, is_shared FROM tensors")
        for owner, name, file_name, nbytes, text, is_shared in rows:
            file = files.restore(file_name, owner, nbytes)
            file.form = read_form(json.loads(text))
            self.of(owner)[name] = ResidentTensor(name, file, file.form, bool(is_shared))

    def of(self, owner: str) -> dict[str, ResidentTensor]:
        return self._by_owner[owner]

    def shared(self) -> list[ResidentTensor]:
        return [x for owned in self._by_owner.values() for x in owned.values() if x.is_shared]

    def get(self, user: str, reference: Reference) -> ResidentTensor:
        """A tensor that `user` may read. One that they may not gives the error of an absent one."""
        name, owner = reference
        if owner in (None, user):
            if name not in self.of(user):
                raise NotFoundError(f"there is no tensor named {name!r}")
            return self.of(user)[name]
        tensor = self._by_owner.get(owner, {}).get(name)
        if tensor is None or not tensor.is_shared:
            raise NotFoundError(f"the owner {reprlib.repr(owner)} shares no tensor named {name!r}")
        return tensor

    def own_name(self, user: str, reference: Reference) -> str:
        """The name of a tensor that `user` may replace or delete."""
        if reference.owner not in (None, user):
            self.get(user, reference)
            raise AccessError(
                f"only {reference.owner!r} can replace or delete their tensor {reference.name!r}"
            )
        return reference.name

    def draft(self, owner: str, name: str, form: TensorForm, file_name: str = "") -> ResidentTensor:
        """The next value of a name, whose file is held once and is still to be written. A job that
        is restored gives the name that its file was allocated under."""
        old = self.of(owner).get(name)
        needs = owner, _file_bytes(form), old.file if old else None
        file = self._files.expect(file_name, *needs) if file_name else self._files.allocate(*needs)
        file.form = form
        return ResidentTensor(name, file, form, self._is_shared(owner, name))

    def refitted(self, draft: ResidentTensor, form: TensorForm) -> ResidentTensor:
        """The draft for the form that its value turned out to have."""
        self._files.resize(draft.file, _file_bytes(form))
        draft.file.form = form
        return draft._replace(form=form)

    async def assign(
        self,
        drafts: Sequence[ResidentTensor],
        is_shared: bool | None = None,
        statements: Sequence[Statement] = (),
        written: Sequence[File] = (),
    ) -> list[ResidentTensor]:
        """Give the names their new values, in one transaction with `statements`, which record the
        files `written`. Unless `is_shared` says otherwise, a name stays as shared as it is."""
        async with self._changing:
            tensors = [
                each._replace(is_shared=self._is_shared(each.file.owner, each.name, is_shared))
                for each in drafts
            ]
            # Held before the write, which may go through even if this task is cancelled.
            files = [each.file.hold() for each in tensors]
            try:
                await self._files.commit([*map(_row, tensors), *statements], [*files, *written])
            except StorageError:
                for file in files:
                    file.release()
                raise
            for tensor in tensors:
                with tensor.file as file:
                    self._forget(file.owner, tensor.name)
                    self.of(file.owner)[tensor.name] = tensor
                    self._files.keep(file, file.owner)
        return tensors

    async def delete(self, user: str, reference: Reference) -> None:
        name = self.own_name(user, reference)
        async with self._changing:
            self.get(user, reference)
            deletion = "DELETE FROM tensors WHERE owner = ? AND name = ?", user, name
            await self._files.commit([deletion])
            self._forget(user, name)

    def _is_shared(self, owner: str, name: str, wanted: bool | None = None) -> bool:
        if wanted is not None:
            return wanted
        return name in self.of(owner) and self.of(owner)[name].is_shared

    def _forget(self, owner: str, name: str) -> None:
        if old := self.of(owner).pop(name, None):
            self._files.let_go(old.file, owner)


def _file_bytes(form: TensorForm) -> int:
    return len(sole_header("tensor", form)) + form.nbytes


def _row(tensor: ResidentTensor) -> Statement:
    name, file, form, is_shared = tensor
    values = file.owner, name, file.name, file.nbytes, write_json(write_form(form)), is_shared
    return "INSERT OR REPLACE INTO tensors VALUES (?, ?, ?, ?, ?, ?)", *values
