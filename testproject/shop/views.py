from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from testproject.shop import checkout
from testproject.shop.models import Order, Product
from testproject.shop.workers import send_email

OrderForm = forms.modelform_factory(Order, fields=["product", "email", "card"])


class SubscribeForm(forms.Form):
    address = forms.EmailField(label="Email")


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
    checkout.place(form.instance)
    messages.success(request, f"{form.instance} is placed. Reload to follow it.")
    return redirect("index")


@require_POST
def subscribe(request: HttpRequest) -> HttpResponse:
    form = SubscribeForm(request.POST)
    if not form.is_valid():
        return index(request, subscribe_form=form)
    job = send_email.enqueue(to=form.cleaned_data["address"])
    messages.success(request, f"Your welcome mail is {job.id}. The worker prints it.")
    return redirect("index")
