import pytest

import einfold
from einfold.server.database import Database
from einfold.server.files import Files
from einfold.server.quotas import Charge
from einfold.server.settings import Settings


@pytest.fixture
def files(tmp_path):
    database = Database(tmp_path)
    yield Files(Settings(data_dir=tmp_path, max_storage_bytes=1000), database)
    database.close()


def test_a_result_that_has_its_room_is_not_refused_for_tensors_deleted_since(files):
    result = files.allocate("ada", 600)
    files.quotas.charge("deleted, but still read", [Charge("ada", passing_bytes=1200)])
    for nbytes in (600, 500):
        files.resize(result, nbytes)
        assert result.nbytes == nbytes
    with pytest.raises(einfold.OverloadError):
        files.resize(result, 501)
