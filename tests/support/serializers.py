"""Serializers of each kind that a saver may be given."""

import os
import pickle

from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer


class Scrambler:
    def encrypt(self, plain):
        pad = os.urandom(len(plain))
        return "pad", pad + bytes(a ^ b for a, b in zip(pad, plain, strict=True))

    def decrypt(self, name, data):
        return bytes(a ^ b for a, b in zip(data, data[len(data) // 2 :], strict=False))


class Pickles:
    def dumps_typed(self, value):
        return "pickle", pickle.dumps(value)

    def loads_typed(self, data):
        return pickle.loads(data[1])


class Sorting(JsonPlusSerializer):
    """What it does to a value depends on the whole of it."""

    def dumps_typed(self, value):
        if type(value) is dict:
            value = dict(sorted(value.items(), key=lambda item: str(item[0])))
        return super().dumps_typed(value)


SERIALIZERS = {
    "default": JsonPlusSerializer(),
    "fallback": JsonPlusSerializer(pickle_fallback=True),
    "encrypted": EncryptedSerializer(Scrambler(), JsonPlusSerializer(pickle_fallback=True)),
    "pickle": Pickles(),
    "subclass": Sorting(),
}
