"""One text of a statement for every database.

A statement is ordinary SQL, with a token wherever the databases differ:

    ?               A parameter.
    @in_list        Tests the column before it against a parameter that is a list.
    @index(name)    After a table: read it through this index, whatever the statistics say.
    @by_id(table)   The table, read through its primary key.
    @for_update     Lock the rows that are read, waiting for any that are locked.
    @skip_locked    Lock the rows that are read, leaving out any that are locked.
    @for_delete     As @skip_locked, and also leave out the rows that `Database.keep` protects.
    @epoch(column)  A time, in seconds since 1970.
    @clock          The database's own time, in seconds since 1970.
    @length(column) The length of a text. For long arguments it may stop at `LONG_CHARACTERS`.
    @args           A job's arguments, wherever this database keeps them.

Nothing else is changed, and neither is anything inside a string literal.
"""

import re
from collections.abc import Mapping
from itertools import count

_LITERAL = r"'[^']*'"
_TOKEN = re.compile(rf"{_LITERAL}|@(?P<name>\w+)(?:\((?P<argument>[\w.]+)\))?")
_PARAMETER = re.compile(rf"{_LITERAL}|(?P<mark>\?)")


def translate(sql: str, spellings: Mapping[str, str], placeholder: str) -> str:
    """Spell a statement for one database.

    In a spelling, `{}` stands for the token's argument, and a key such as "by_id(moul_job)" spells
    the token for that argument alone. In the placeholder, `{}` stands for the parameter's number.
    """
    numbers = count(1)

    def spell_token(match: re.Match[str]) -> str:
        if not match["name"]:
            return match[0]
        spelling = spellings.get(match[0].removeprefix("@")) or spellings[match["name"]]
        return spelling.format(match["argument"])

    def spell_parameter(match: re.Match[str]) -> str:
        return placeholder.format(next(numbers)) if match["mark"] else match[0]

    return _PARAMETER.sub(spell_parameter, _TOKEN.sub(spell_token, sql))
