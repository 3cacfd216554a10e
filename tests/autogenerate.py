"""Alembic's autogenerate, for an application that has no models."""

import sqlalchemy
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations


def autogenerate_and_upgrade(url, **options):
    """Write the migration that Alembic would, run it, and return its code."""
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        context = MigrationContext.configure(connection, opts=options)
        code = render_python_code(produce_migrations(context, sqlalchemy.MetaData()).upgrade_ops)
        exec(f"if True:\n    {code}", {"op": Operations(context), "sa": sqlalchemy})
    return code
