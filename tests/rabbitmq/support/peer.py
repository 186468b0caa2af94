"""What another team's program does with pika. A test's statements follow this text."""

import json
import os
import random
import threading
import time

import pika

connection = pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"]))
channel = connection.channel()
channel.confirm_delivery()


def limited(queue, length, kind="classic"):
    """Declares a queue that refuses publishes once it is full."""
    arguments = {"x-queue-type": kind, "x-max-length": length, "x-overflow": "reject-publish"}
    channel.queue_declare(queue, durable=True, arguments=arguments)


def take(queue):
    """The next delivery, not acknowledged: its tag, properties and body."""
    for _ in range(2000):
        method, properties, body = channel.basic_get(queue)
        if method:
            return method.delivery_tag, properties, body
        time.sleep(0.02)
    raise TimeoutError(queue)


def reject(queue):
    channel.basic_reject(take(queue)[0], requeue=False)


def answer(queue, outcome, **more):
    """Consumes one message and sends its receipt. Returns the resend number that it had."""
    tag, properties, _ = take(queue)
    headers = properties.headers
    receipt = {"receipt_id": headers["mq-receipt-id"], "resend": headers["mq-resend"], "outcome": outcome, **more}
    channel.basic_publish("", headers["mq-receipt-to"], json.dumps(receipt), mandatory=True)
    channel.basic_ack(tag)
    return headers["mq-resend"]


def drain(queue, count, pause=0):
    """Consumes until `count` different bodies have come. Returns how many deliveries that took."""
    channel.basic_qos(prefetch_count=50)
    seen = set()
    for deliveries, (method, _, body) in enumerate(channel.consume(queue, inactivity_timeout=40), 1):
        channel.basic_ack(method.delivery_tag)
        seen.add(body)
        time.sleep(pause)
        if len(seen) == count:
            return deliveries


def depth(queue):
    return channel.queue_declare(queue, passive=True).method.message_count


def spoil_binding(exchange, kind, queue, pattern, key):
    """Binds while the exchange is being deleted, until the binding exists and does not route `key`.

    That takes a few tries on RabbitMQ 4.2. On a broker without the fault, the binding stays sound.
    """
    other = pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"]))
    deleter, pauses = other.channel(), random.Random(1)
    channel.queue_declare(queue, durable=True)
    for _ in range(100):
        channel.exchange_declare(exchange, kind, durable=True)
        channel.queue_bind(queue, exchange, pattern)
        try:
            channel.basic_publish(exchange, key, "probe", mandatory=True)
            channel.queue_purge(queue)
        except pika.exceptions.UnroutableError:
            break
        binder = connection.channel()
        deletion = threading.Timer(pauses.random() / 1000, deleter.exchange_delete, [exchange])
        deletion.start()
        time.sleep(pauses.random() / 1000)
        try:
            binder.queue_bind(queue, exchange, pattern)
            binder.close()
        except pika.exceptions.ChannelClosedByBroker:
            pass
        deletion.join()
    other.close()
