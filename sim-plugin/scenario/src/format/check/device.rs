//! `[[device]]`.

use crate::config::{DeviceConfig, Feature, MAX_DEVICES, MAX_MEMORY, MAX_MULTIPROCESSORS};
use bytesize::ByteSize;

use super::Result;
use crate::format::error::Mistake;
use crate::format::file;
use crate::format::values::At;

pub fn devices(tables: &[At<file::Device>]) -> Result<Vec<DeviceConfig>> {
    let mut devices = Vec::new();
    for table in tables {
        let count = table.count.as_ref().map_or(1, |count| count.0);
        if count > (MAX_DEVICES - devices.len()) as u64 {
            let cause = format!("the limit is {MAX_DEVICES} devices");
            return Err(match &table.count {
                Some(count) => Mistake::at(count, cause),
                None => Mistake::at(table, cause),
            });
        }
        devices.extend(std::iter::repeat_n(device(table)?, count as usize));
    }
    Ok(devices)
}

fn device(table: &file::Device) -> Result<DeviceConfig> {
    let mut device = table.profile.as_ref().map(|profile| profile.0.device()).unwrap_or_default();
    if let Some(memory) = &table.memory {
        if memory.0 > MAX_MEMORY {
            let limit = ByteSize(MAX_MEMORY);
            return Err(Mistake::at(memory, format!("a device has at most {limit:.0} of memory")));
        }
        device.memory = Some(memory.0);
    }
    if let Some(count) = &table.multiprocessors {
        if !(1..=MAX_MULTIPROCESSORS.into()).contains(&count.0) {
            let cause = format!("a device has from 1 to {MAX_MULTIPROCESSORS} multiprocessors");
            return Err(Mistake::at(count, cause));
        }
        device.multiprocessors = Some(count.0 as u32);
    }
    for (link, own) in [
        (&mut device.to_device, table.to_device.as_ref()),
        (&mut device.from_device, table.from_device.as_ref()),
        (&mut device.to_peer, table.to_peer.as_ref()),
    ] {
        let bandwidth = own.and_then(|own| own.bandwidth.as_ref()).or(table.bandwidth.as_ref());
        let latency = own.and_then(|own| own.latency.as_ref()).or(table.latency.as_ref());
        link.bandwidth = bandwidth.map(|rate| rate.0).or(link.bandwidth);
        link.latency = latency.map_or(link.latency, |time| time.0);
    }
    device.startup = table.startup.as_ref().map(|time| time.0).unwrap_or_default();
    for (feature, switch) in [
        (Feature::PeerAccess, &table.peer_access),
        (Feature::UnifiedMemory, &table.unified_memory),
        (Feature::EmptyImages, &table.empty_images),
        (Feature::Fill, &table.fill),
    ] {
        device.lacks.extend(switch.as_ref().filter(|switch| !switch.0).map(|_| feature));
    }
    Ok(device)
}
