"""Text encoders and encoder-decoders from transformers."""

from catalogue.architecture import (
    ENCODER,
    SPECIAL_TOKENS,
    TWO_STACKS,
    VOCABULARY,
    from_transformers,
    padded_on_the_right,
    with_target,
)

TOKENS = {"vocab_size": VOCABULARY, **SPECIAL_TOKENS}
BART = {**TOKENS, **TWO_STACKS, "decoder_start_token_id": 2}
T5 = {**TOKENS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}


def encoder(name, class_name, base=ENCODER, **settings):
    return from_transformers(name, class_name, base | settings, padded_on_the_right)


def encoder_decoder(name, class_name, base, **settings):
    return from_transformers(name, class_name, base | settings, with_target(padded_on_the_right), padded_on_the_right)


ENCODERS = [
    encoder("BERT", "BertForMaskedLM"),
    encoder("RoBERTa", "RobertaForSequenceClassification"),
    encoder("XLM-RoBERTa", "XLMRobertaForTokenClassification"),
    encoder("DistilBERT", "DistilBertForQuestionAnswering", TOKENS, dim=32, hidden_dim=48, n_layers=2, n_heads=4),
    encoder("ALBERT", "AlbertModel", embedding_size=16),
    encoder("ELECTRA", "ElectraForPreTraining", embedding_size=16),
    encoder("DeBERTa-v2", "DebertaV2Model", relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8),
    encoder("MPNet", "MPNetModel"),
    encoder("ModernBERT", "ModernBertForMaskedLM", cls_token_id=1, sep_token_id=2, local_attention=8),
    encoder("Longformer", "LongformerModel", attention_window=4),
    encoder("XLNet", "XLNetModel", TOKENS, d_model=32, d_inner=48, n_layer=2, n_head=4),
]

ENCODER_DECODERS = [
    encoder_decoder("T5", "T5ForConditionalGeneration", T5),
    encoder_decoder("mT5", "MT5ForConditionalGeneration", T5, num_decoder_layers=2),
    encoder_decoder("BART", "BartForConditionalGeneration", BART),
    encoder_decoder("Marian", "MarianMTModel", BART),
    encoder_decoder("Pegasus", "PegasusForConditionalGeneration", BART),
    encoder_decoder("M2M-100", "M2M100ForConditionalGeneration", BART),
]
