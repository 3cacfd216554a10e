"""Twenty buyers race for ten items. The lock orders them, and the fence refuses one that outlived its lease.

LEADERLIB_URL=sqlite:///locks.db python stock.py
"""

import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import leaderlib
from leaderlib.fencing import fence_sql

coordinator = leaderlib.connect()


def buy(item: str) -> bool:
    with closing(sqlite3.connect("shop.db")) as shop, coordinator.lock(f"stock/{item}") as lease, shop:
        fence_sql(shop, f"stock/{item}", lease.token)
        (left,) = shop.execute("SELECT left FROM stock WHERE item = ?", [item]).fetchone()
        if left:
            shop.execute("UPDATE stock SET left = ? WHERE item = ?", [left - 1, item])
        return bool(left)


if __name__ == "__main__":
    with closing(sqlite3.connect("shop.db")) as shop, shop:
        shop.execute("CREATE TABLE IF NOT EXISTS stock (item TEXT PRIMARY KEY, left INTEGER)")
        shop.execute("REPLACE INTO stock VALUES ('kettle', 10)")
    with ProcessPoolExecutor(4) as buyers:
        print(f"sold {sum(buyers.map(buy, ['kettle'] * 20))} of 10")
