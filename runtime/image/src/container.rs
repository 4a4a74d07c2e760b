//! What surrounds an image: LLVM's offload binary, and the compiler's name that the image carries.

use memchr::memmem;
use zerocopy::FromBytes;

use crate::ImageError;

const MAGIC: &[u8] = b"\x10\xFF\x10\xAD";

#[derive(FromBytes)]
#[repr(C)]
struct Header {
    _magic: [u8; 4],
    version: u32,
    _size: u64,
    entry_offset: usize,
    /// In version 1, the size of the only entry.
    entry_count: u64,
}

#[derive(FromBytes)]
#[repr(C)]
struct Contents {
    _kinds_flags_and_strings: [u64; 3],
    image_offset: usize,
    image_size: usize,
}

/// The image inside an offload binary; any other bytes are an image already.
pub fn unwrap_image(bytes: &[u8]) -> Result<&[u8], ImageError> {
    if !bytes.starts_with(MAGIC) {
        return Ok(bytes);
    }
    let header: Header = read_at(bytes, 0).ok_or(ImageError::ContainerBounds("header"))?;
    match (header.version, header.entry_count) {
        (1, _) | (2, 1) => {}
        (2, count) => return Err(ImageError::ContainerImages(count)),
        (version, _) => return Err(ImageError::ContainerVersion(version)),
    }
    let contents: Contents =
        read_at(bytes, header.entry_offset).ok_or(ImageError::ContainerBounds("entry"))?;
    bytes
        .get(contents.image_offset..)
        .and_then(|rest| rest.get(..contents.image_size))
        .ok_or(ImageError::ContainerBounds("image"))
}

/// The image of the first offload binary anywhere in a file, such as an executable.
pub fn first_image_in(file: &[u8]) -> Option<&[u8]> {
    unwrap_image(&file[file.windows(MAGIC.len()).position(|bytes| bytes == MAGIC)?..]).ok()
}

fn read_at<T: FromBytes>(bytes: &[u8], offset: usize) -> Option<T> {
    T::read_from_prefix(bytes.get(offset..)?).ok().map(|(value, _)| value)
}

const SIGNATURE: &[u8] = b"clang version ";

/// The major versions of clang that have signed an image. A cubin has no signature.
pub fn clang_versions(image: &[u8]) -> impl Iterator<Item = u32> {
    memmem::find_iter(image, SIGNATURE).filter_map(|at| {
        let rest = &image[at + SIGNATURE.len()..];
        let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        str::from_utf8(&rest[..digits]).ok()?.parse().ok()
    })
}

#[test]
fn every_signature_is_read() {
    let image = b"\0Debian clang version 19.1.7\0clang version x\0clang version 23.1.3 (conda)\0";
    assert_eq!(clang_versions(image).collect::<Vec<_>>(), [19, 23]);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn container(version: u64, image_size: u64) -> Vec<u8> {
        let size_or_count = if version == 1 { 40 } else { 1 };
        let words = [0xAD10FF10 | version << 32, 76, 32, size_or_count, 0, 0, 0, 72, image_size];
        words.iter().flat_map(|word| word.to_le_bytes()).chain(*b"code").collect()
    }

    #[test]
    fn wrapped_and_bare_images_agree() {
        assert_eq!(unwrap_image(&container(1, 4)), Ok(&b"code"[..]));
        assert_eq!(unwrap_image(&container(2, 4)), Ok(&b"code"[..]));
        assert_eq!(unwrap_image(b"code"), Ok(&b"code"[..]));
    }

    #[test]
    fn a_bad_container_is_refused_with_the_cause() {
        assert_eq!(unwrap_image(&container(3, 4)), Err(ImageError::ContainerVersion(3)));
        let mut several = container(2, 4);
        several[24] = 2;
        assert_eq!(unwrap_image(&several), Err(ImageError::ContainerImages(2)));
        assert_eq!(
            unwrap_image(&container(1, u64::MAX)),
            Err(ImageError::ContainerBounds("image"))
        );
        assert_eq!(unwrap_image(&container(1, 4)[..40]), Err(ImageError::ContainerBounds("entry")));
    }
}
