"""A client that shares no code with the bridge. It reads one request and prints its answer."""

import decimal
import json
import os
import sys

import pika


def binary(value):
    """Turns each text that begins with 0x into bytes, names included, and `decimal:1.5` into that."""
    if isinstance(value, str) and value.startswith("decimal:"):
        return decimal.Decimal(value.removeprefix("decimal:"))
    if isinstance(value, dict):
        return {binary(name): binary(item) for name, item in value.items()}
    if isinstance(value, list):
        return [binary(item) for item in value]
    return bytes.fromhex(value[2:]) if isinstance(value, str) and value.startswith("0x") else value


request = json.load(sys.stdin)
connection = pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"]))
channel = connection.channel()
channel.confirm_delivery()
answer = None

if "publish" in request:
    for message in binary(request["messages"]):
        properties = pika.BasicProperties(**message["properties"])
        channel.basic_publish(request["publish"], message["key"], message["body"], properties, mandatory=True)
else:
    method, properties, body = next(channel.consume(request["consume"], inactivity_timeout=20))
    headers = properties.headers
    if "outcome" in request:
        receipt = {"receipt_id": headers["mq-receipt-id"], "resend": headers["mq-resend"], **request["outcome"]}
        channel.basic_publish("", headers["mq-receipt-to"], json.dumps(receipt), mandatory=True)
    channel.basic_ack(method.delivery_tag)
    answer = {"body": body.decode(), "key": method.routing_key, **vars(properties)}

connection.close()
json.dump(answer, sys.stdout)
