"""What another team's program does with pika. A test's statements follow this text."""

import json
import os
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
