"""A dataset that is read from the Hub gives the same splits as its clone."""

from lmstream.data.files.listing import list_corpus


def test_each_setting_takes_its_own_split_of_a_repository(hub):
    train, test = (f"data/{split}-00000-of-00001.jsonl" for split in ("train", "test"))
    hub.commit("owner/texts", dict.fromkeys([".gitattributes", "README.md", train, test], b'"text"'))
    for setting, taken, other in [("data.train", train, test), ("data.eval", test, train)]:
        listing = list_corpus(setting, "hf://datasets/owner/texts")
        assert [file.name for file in listing.files] == [taken]
        assert listing.left_out == {
            "hidden": [".gitattributes"],
            "documentation": ["README.md"],
            "of another split": [other],
        }
