"""The sound that a speech model hears in its canary: a second of a rising tone."""

import base64
import io
import wave

import numpy as np
from numpy.typing import NDArray

MODEL_TYPE = "whisper"  # the one encoder-decoder for which the plugins can build a prompt
SAMPLE_RATE = 16_000
_SAMPLE_BYTES = 2


def samples() -> NDArray[np.float32]:
    seconds = np.linspace(0, 1, SAMPLE_RATE)
    tone = 0.25 * np.sin(2 * np.pi * 440 * (seconds + seconds**2))
    return np.array(tone, np.float32)


def wav_file() -> bytes:
    data = io.BytesIO()
    with wave.open(data, "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(_SAMPLE_BYTES)
        sound.setframerate(SAMPLE_RATE)
        sound.writeframes((samples() * np.iinfo(np.int16).max).astype("<i2").tobytes())
    return data.getvalue()


def data_url() -> str:
    return "data:audio/wav;base64," + base64.b64encode(wav_file()).decode()
