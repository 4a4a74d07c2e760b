//! `simrun devices`.

use std::process::ExitCode;

use anstream::println;
use anyhow::{Context, Result};
use bytesize::ByteSize;
use simrun_plugin_api::{DeviceInfo, LoadedPlugin, Location, Plugin};

use crate::environment::{self, DeviceOptions};
use crate::runtime::Runtime;
use crate::text::counted;

pub fn run(options: &DeviceOptions) -> Result<ExitCode> {
    let runtime = Runtime::unpack()?;
    let variables = options.variables(&runtime)?;
    for (name, value) in &variables {
        // SAFETY: this command has started no thread, and has loaded no plugin that could have.
        unsafe { std::env::set_var(name, value) };
    }
    for plugin in environment::plugins_of(&variables) {
        match devices_of(&Location::of(&plugin, runtime.folder())) {
            Ok(devices) => {
                println!("{plugin}: {}", counted(devices.len(), "device"));
                devices.iter().enumerate().for_each(|(index, device)| describe(index, device));
            }
            Err(cause) => println!("{plugin}: no devices: {cause:#}"),
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn devices_of(location: &Location) -> Result<Vec<DeviceInfo>> {
    // SAFETY: the plugin is ours, or one that the user has asked to run.
    let plugin = unsafe { LoadedPlugin::open_at(location) }.context("cannot load the plugin")?;
    Ok(plugin.devices()?)
}

fn describe(index: usize, device: &DeviceInfo) {
    println!("  {index}: {} ({}, {})", device.name, device.architecture, ByteSize(device.memory));
    println!("     uid: {}", device.uid);
    device.details.lines().for_each(|line| println!("     {line}"));
}
