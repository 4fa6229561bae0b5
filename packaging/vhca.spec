# scripts/release installs the files in %%{_topdir}/files first. The command is static, so the package
# fits every release of Fedora and RHEL. The C library would not, and is left out.
Name: vhca
Version: %{version}
Release: 1
Summary: Virtual InfiniBand adapter for QEMU
License: (MIT OR Apache-2.0) AND GPL-2.0-only
AutoReqProv: no
Recommends: bubblewrap
Recommends: /usr/bin/curl

%define _build_id_links none
%define __os_install_post %{nil}

%description
Runs stock RDMA programs, with kernel bypass, on a machine with no card.

%install
mkdir -p %{buildroot}/usr
cp -a %{_topdir}/files/usr/bin %{_topdir}/files/usr/share %{buildroot}/usr
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%files
/usr/bin/vhca
/usr/share/bash-completion/completions/vhca
/usr/share/fish/vendor_completions.d/vhca.fish
/usr/share/zsh/site-functions/_vhca
%doc /usr/share/doc/vhca
%doc /usr/share/man/man1/*
