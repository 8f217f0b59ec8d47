from ktlite.checkpoint import open_checkpoint
from tests.ktlite.family.chat.checkpoints import write_files


def test_the_settings_for_images_are_found_where_transformers_looks(tmp_path):
    checkpoint = open_checkpoint(write_files(tmp_path, config={}))
    assert checkpoint.preprocessor_config() == {}
    write_files(tmp_path, preprocessor_config={"max_pixels": 1}, processor_config={"processor_class": "Any"})
    assert checkpoint.preprocessor_config() == {"max_pixels": 1}
    write_files(tmp_path, processor_config={"image_processor": {"max_pixels": 2}})
    assert checkpoint.preprocessor_config() == {"max_pixels": 2}
