// The least contrast of any visible HTML text with what is behind it, as WCAG 2 defines contrast.
() => {
  const channels = (colour) => colour.match(/[\d.]+/g).map(Number);
  const linear = (value) => (value <= 10 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const ratios = [...document.querySelectorAll("body *:not(svg *)")]
    .filter((each) => each.checkVisibility() && [...each.childNodes].some((node) => node.nodeValue?.trim()))
    .map((each) => {
      let behind = each;
      while (channels(getComputedStyle(behind).backgroundColor)[3] === 0) behind = behind.parentElement;
      const colours = [getComputedStyle(each).color, getComputedStyle(behind).backgroundColor];
      const [dark, light] = colours.map(channels).map(luminance).sort((a, b) => a - b);
      return (light + 0.05) / (dark + 0.05);
    });
  return Math.min(...ratios);
}
