from uuid import uuid4

from django import forms
from django.contrib import messages
from django.db import IntegrityError, transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from testproject.shop import checkout
from testproject.shop.models import Order, Product, Subscriber
from testproject.shop.workers import export_prices, send_email


class OrderForm(forms.Form):
    token = forms.UUIDField(initial=uuid4, widget=forms.HiddenInput)
    product = forms.ModelChoiceField(Product.objects.order_by("name"))
    email = forms.EmailField(max_length=254)
    card = forms.ChoiceField(label="Test card", choices=Order.Card.choices)


class SubscribeForm(forms.Form):
    address = forms.EmailField(label="Email", max_length=254)


def index(request: HttpRequest, **rejected_forms: forms.BaseForm) -> HttpResponse:
    context = {
        "products": Product.objects.order_by("name"),
        "orders": Order.objects.select_related("product").order_by("-pk")[:10],
        "order_form": OrderForm(),
        "subscribe_form": SubscribeForm(),
    }
    return render(request, "shop/index.html", context | rejected_forms)


@require_POST
def order(request: HttpRequest) -> HttpResponse:
    form = OrderForm(request.POST)
    if not form.is_valid():
        return index(request, order_form=form)
    order = Order(**form.cleaned_data)
    try:
        checkout.place(order)
    except checkout.SoldOut as error:
        form.add_error("product", str(error))
        return index(request, order_form=form)
    except IntegrityError:  # A double click.
        order = Order.objects.get(token=order.token)
    messages.success(request, f"{order} is placed. Open it below to approve or refuse it.")
    return redirect("index")


@require_POST
def subscribe(request: HttpRequest) -> HttpResponse:
    form = SubscribeForm(request.POST)
    if not form.is_valid():
        return index(request, subscribe_form=form)
    address = form.cleaned_data["address"].lower()
    # The row and its job commit together, and the unique column turns a second click away.
    with transaction.atomic():
        _, is_new = Subscriber.objects.get_or_create(address=address)
        if is_new:
            send_email.enqueue(to=address)
    messages.success(request, f"{address} is subscribed. The worker prints the welcome mail.")
    return redirect("index")


@require_POST
def export(request: HttpRequest) -> HttpResponse:
    return render(request, "shop/export.html", {"job": export_prices.enqueue()})
