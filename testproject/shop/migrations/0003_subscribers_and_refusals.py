from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("shop", "0002_order_flow"),
    ]

    operations = [
        migrations.CreateModel(
            name="Subscriber",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("address", models.EmailField(max_length=254, unique=True)),
            ],
        ),
        migrations.AlterField(
            model_name="order",
            name="status",
            field=models.CharField(
                choices=[
                    ("placed", "Placed"),
                    ("paid", "Paid, awaiting approval"),
                    ("approved", "Approved"),
                    ("refused", "Refused"),
                    ("shipped", "Shipped"),
                    ("cancelled", "Cancelled"),
                    ("refunded", "Refunded"),
                ],
                default="placed",
                max_length=10,
            ),
        ),
    ]
