-- Sizes and offsets in bytes: of an entry's header, and of a lock's token without the `+` that a waiter adds.
local HEADER, WRITE_ID, TIMES, TOKEN = 36, 16, 24, 32
