//! Prints the bindings of `batchnorm-onednn-sys`. `cargo xtask onednn bindings` runs it, with
//! libclang at hand and clang's options as the arguments. It is a program of its own so that the
//! other commands need not compile bindgen.

use bindgen::callbacks::{EnumVariantCustomBehavior, EnumVariantValue, ParseCallbacks};

/// Without the `dnnl_` prefix. The constants of an enum come along with the functions that take it.
const FUNCTIONS: &[&str] = &[
    "version",
    "status2str",
    "engine_(create|destroy)",
    "stream_(create|destroy)",
    "memory_(create|destroy|set_data_handle)",
    "memory_desc_(create_with_tag|destroy|get_size)",
    "post_ops_(create|destroy|append_eltwise|append_sum)",
    "primitive_attr_(create|destroy|set_post_ops|set_scratchpad_mode)",
    "primitive_desc_(destroy|query|query_md)",
    "primitive_(create|destroy|execute)",
    "(batch_normalization|eltwise)_(forward|backward)_primitive_desc_create",
    "(binary|reorder)_primitive_desc_create",
];

const CONSTANTS: &[&str] = &[
    "DNNL_ARG_(DIFF_)?(SRC|DST|SCALE|SHIFT)",
    "DNNL_ARG_(SRC_1|MEAN|VARIANCE|WORKSPACE|SCRATCHPAD)",
    "DNNL_RUNTIME_(SEQ|OMP|TBB)",
    "DNNL_VERSION_MAJOR",
];

/// Of oneDNN's many hundreds of format tags, those of a `[batch, channels, plane]` tensor.
const FORMAT_TAGS: &[&str] = &["dnnl_ncw", "dnnl_nwc", "dnnl_nCw8c", "dnnl_nCw16c"];

#[derive(Debug)]
struct FewFormatTags;

impl ParseCallbacks for FewFormatTags {
    fn enum_variant_behavior(
        &self,
        name: Option<&str>,
        variant: &str,
        _: EnumVariantValue,
    ) -> Option<EnumVariantCustomBehavior> {
        let unwanted = name?.ends_with("dnnl_format_tag_t") && !FORMAT_TAGS.contains(&variant);
        unwanted.then_some(EnumVariantCustomBehavior::Hide)
    }
}

fn main() -> anyhow::Result<()> {
    let bindings = bindgen::builder()
        .header_contents("wrapper.h", "#include <dnnl.h>\n#include <dnnl_debug.h>")
        .clang_args(std::env::args().skip(1))
        .allowlist_function(format!("dnnl_({})", FUNCTIONS.join("|")))
        .allowlist_var(CONSTANTS.join("|"))
        .allowlist_type("dnnl_(normalization|stream)_flags_t")
        .parse_callbacks(Box::new(FewFormatTags))
        .prepend_enum_name(false)
        .generate_comments(false)
        .layout_tests(false)
        .use_core()
        .merge_extern_blocks(true)
        .rust_target(env!("CARGO_PKG_RUST_VERSION").parse()?)
        .generate()?;
    print!("{bindings}");
    Ok(())
}
