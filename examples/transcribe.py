"""Transcribe speech with the pretrained openai/whisper-tiny, on the best device here.

pip install ".[examples]"
python examples/transcribe.py RECORDING [--device DEVICE]
"""

import argparse

import soundfile
import soxr
import transformers

import devfw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording", help="a WAV, FLAC, Ogg or MP3 file")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    try:
        device = devfw.torch_device(given.device)
        channels, rate = soundfile.read(given.recording, dtype="float32", always_2d=True)
    except (devfw.Error, soundfile.SoundFileError) as error:
        parser.error(str(error))

    transformers.logging.set_verbosity_error()
    recognize = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device=device)
    sound = soxr.resample(channels.mean(axis=1), rate, recognize.feature_extractor.sampling_rate)
    # Beyond 30 s, Whisper finds its place by timestamps.
    heard = recognize(sound, return_timestamps=len(channels) > 30 * rate, generate_kwargs={"num_beams": 1})
    print(heard["text"].strip())


if __name__ == "__main__":
    main()
