"""Places the orders on standard input with Django. It never retries."""

import os
import sys

import django
from django.conf import settings
from django.db import Error, models, transaction

DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
settings.configure(DATABASES={"default": DATABASE})
django.setup()


class Order(models.Model):
    reference: "models.IntegerField[int, int]" = models.IntegerField()

    class Meta:
        app_label = "shop"
        db_table = "orders"


class Line(models.Model):
    order: "models.ForeignKey[Order, Order]" = models.ForeignKey(Order, models.CASCADE)
    reference: "models.IntegerField[int, int]" = models.IntegerField()
    item: "models.IntegerField[int, int]" = models.IntegerField()

    class Meta:
        app_label = "shop"
        db_table = "lines"


@transaction.atomic
def place(reference: int, items: int) -> list[models.Model]:
    order = Order.objects.create(reference=reference)
    lines = [Line(order=order, reference=reference, item=item) for item in range(items)]
    return [order, *Line.objects.bulk_create(lines)]


print(django.__version__, flush=True)
for request in sys.stdin:
    try:
        rows = place(*map(int, request.split()))
        print("placed", ",".join(str(row.pk) for row in rows), flush=True)
    except Error as error:
        code = getattr(error.__cause__, "sqlstate", None) or "none"
        print(code, *str(error).split(), flush=True)
