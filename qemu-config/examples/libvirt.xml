<!--
  A guest with an HCA of `vhca serve`. Change the two paths, then:
      virsh -c qemu:///session define libvirt.xml
  In the session QEMU runs as you, so it can open your socket. Without KVM the type is qemu.
-->
<domain type='kvm' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>vhca-guest</name>
  <memory unit='GiB'>2</memory>
  <!-- The device maps the guest's RAM. -->
  <memoryBacking>
    <source type='memfd'/>
    <access mode='shared'/>
  </memoryBacking>
  <vcpu>2</vcpu>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <features>
    <acpi/>
  </features>
  <cpu mode='maximum'/>
  <devices>
    <disk type='file' device='disk'>
      <driver name='qemu' type='qcow2'/>
      <source file='/path/to/guest.qcow2'/>
      <target dev='vda' bus='virtio'/>
    </disk>
    <console type='pty'/>
  </devices>
  <!-- libvirt has no element for vfio-user, and knows nothing of this slot. -->
  <qemu:commandline>
    <qemu:arg value='-device'/>
    <qemu:arg value='{"driver":"vfio-user-pci","bus":"pcie.0","addr":"0x10","x-msg-timeout":2147483647,"socket":{"type":"unix","path":"/run/user/1000/vhca/hca0"}}'/>
  </qemu:commandline>
</domain>
